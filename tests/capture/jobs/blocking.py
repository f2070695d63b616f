"""Two ranks whose iterations each block for DELAY_S in a different way."""

import select
import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import run
from torch.nn.parallel import DistributedDataParallel

from traces import capture

DELAY_S = 0.3


def slow_read(_=None):
    select.select([], [], [], DELAY_S)
    return 0


def in_thread(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    thread.join()


def main(rank):
    model = DistributedDataParallel(torch.nn.BatchNorm1d(4))
    # Each epoch's worker starts with that epoch, so nothing is fetched ahead.
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=slow_read)
    functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait()
    for _ in range(2):
        model(torch.ones(2, 4)).sum().backward()
    capture.begin_iterations()

    def late():
        if rank == 1:
            slow_read()

    def load_beside_a_message():
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        next(iter(loader))
        future.wait()

    def read_beside_a_message():
        work = dist.all_reduce(torch.ones(1), async_op=True)
        slow_read()
        work.wait()

    def read_between_backward_passes():
        model(torch.ones(2, 4)).sum().backward()
        slow_read()

    def wait_in_ddp():
        late()
        loss = model(torch.ones(2, 4)).sum()  # waits for the buffers
        late()
        loss.backward()

    def wait_for_futures():
        late()
        torch.futures.wait_all([dist.all_reduce(torch.ones(1), async_op=True).get_future()])

    def late_message():
        late()
        return dist.all_reduce(torch.ones(1), async_op=True)

    def wait_beside_a_loading_thread():
        batches = torch.utils.data.DataLoader(range(9), collate_fn=lambda _: time.sleep(0.03))
        threading.Thread(target=list, args=[batches]).start()
        late_message().wait()

    def poll():
        work = late_message()
        while not work.is_completed():
            threading.Event().wait(0.02)

    def wait_with_a_timeout():
        work = late_message()
        with suppress(RuntimeError):
            work.wait(timedelta(seconds=0.8 * DELAY_S))
        work.wait()

    def wait_in_a_callback():
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        future.wait()
        late()
        future.then(lambda _: dist.all_reduce(torch.ones(1))).wait()

    for scene in (
        slow_read,
        read_beside_a_message,
        load_beside_a_message,
        read_between_backward_passes,
        lambda: time.sleep(DELAY_S),
        wait_in_ddp,
        lambda: (late(), in_thread(dist.all_reduce, torch.ones(1))),
        lambda: (late(), functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait()),
        wait_beside_a_loading_thread,
        poll,
        wait_with_a_timeout,
        wait_in_a_callback,
        wait_for_futures,  # unseen, so blocking does not count in the next iteration either
        lambda: (slow_read(), capture.add_compute(DELAY_S)),
    ):
        with capture.unrecorded():
            dist.barrier()
        scene()
        capture.end_iteration()


if __name__ == "__main__":
    run(main, 2)
