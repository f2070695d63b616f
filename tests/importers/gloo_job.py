"""A small gloo job: `gloo_job.py RANKS FOLDER WORK`. Ranks are forked to start fast."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import profile, schedule


def profiled_training(rank, folder):
    layers = [torch.nn.Linear(256, 256, bias=False) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers), bucket_cap_mb=0.2
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with profile(
        record_shapes=True,
        schedule=schedule(wait=1, warmup=1, active=3),
        on_trace_ready=lambda done: done.export_chrome_trace(f"{folder}/{rank}.json"),
    ) as profiler:
        for _ in range(5):
            if rank == 1:
                time.sleep(0.1)  # a straggler, for which rank 0 must wait
            model(torch.randn(8, 256)).sum().backward()
            optimizer.step()
            dist.broadcast(torch.ones(10), src=1)
            dist.reduce_scatter(torch.ones(50), [torch.ones(50), torch.ones(50)])
            (dist.send if rank == 0 else dist.recv)(torch.ones(100), 1 - rank, tag=7)
            profiler.step()


def export(profiler, folder, rank):
    folder.mkdir(exist_ok=True)
    profiler.export_chrome_trace(f"{folder}/{rank}.json")


def sub_groups(rank, folder):
    """Profiles of four ranks, in pipelines [0, 2] and [1, 3] and stages [0, 1] and [2, 3]."""
    pipeline = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    stage = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]

    def pass_on(floats, group):
        (dist.send if rank < 2 else dist.recv)(torch.ones(floats), (rank + 2) % 4, group=group)

    def messages():
        pass_on(5000, pipeline)
        (dist.recv if rank % 2 else dist.send)(torch.ones(70), rank ^ 1, group=stage)
        pass_on(9, None)

    def collectives():
        dist.all_reduce(torch.ones(100 + rank // 2), group=stage)
        pass_on(5000, pipeline)

    def all_ranks():
        dist.all_gather_into_tensor(torch.ones(400), torch.ones(100))

    def lockstep():
        dist.all_reduce(torch.ones(100), group=stage)

    def alike():
        pass_on(5000, pipeline)
        pass_on(5000, None)
        (dist.recv if rank % 2 else dist.send)(torch.ones(5000), rank ^ 1, group=stage)

    for work in (messages, collectives, all_ranks, lockstep, alike):
        with profile(record_shapes=True) as profiler:
            work()
        export(profiler, Path(folder, work.__name__), rank)


def unmarked_steps(rank, folder):
    """Six iterations of each kind of loop, profiled without step markers."""
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu")

    def backward(scale=lambda loss: loss):
        scale(model(torch.ones(2, 8)).sum()).backward()

    def in_parts(number):
        backward()
        for parameter in model.parameters():
            optimizer.param_groups[0]["params"] = [parameter]
            optimizer.step()
        optimizer.param_groups[0]["params"] = list(model.parameters())

    def scaled(number):
        backward(lambda loss: scaler.scale(loss * (torch.inf if number in (0, 2, 3) else 1)))
        scaler.step(optimizer)
        scaler.update()

    def skipped_by_hand(number):
        backward()
        if number != 2:
            optimizer.step()

    def accumulated(number):
        for _ in range(2 if number == 2 else 1):
            backward()
        optimizer.step()

    for work in (in_parts, scaled, skipped_by_hand, accumulated):
        with profile(record_shapes=True) as profiler:
            for number in range(6):
                dist.all_reduce(torch.ones(10))
                work(number)
                optimizer.zero_grad()
        export(profiler, Path(folder, work.__name__), rank)


def traffic(rank, folder):
    for _ in range(6):
        time.sleep(0.15)
        dist.all_reduce(torch.ones(120_000))


def run(rank, ranks, folder, work):
    dist.init_process_group("gloo", f"file://{folder}/.store", rank=rank, world_size=ranks)
    work(rank, folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    ranks, folder = int(sys.argv[1]), sys.argv[2]
    work = globals()[sys.argv[3]]
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=run, args=(r, ranks, folder, work)) for r in range(ranks)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))
