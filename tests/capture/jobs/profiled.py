"""DDP with frequent restarts of the profiler, and then under the job's own profiler."""

import torch
import torch.distributed as dist
from ranks import run
from torch.nn.parallel import DistributedDataParallel

from traces.capture.in_job import profiled_recorder


def main(rank):
    profiled_recorder.RUN_S = 0.005
    model = DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        with torch.profiler.record_function("step"):
            model(torch.ones(8, 256)).mean().backward()
            optimizer.step()
            dist.broadcast(torch.ones(1), 0)

    schedule = torch.profiler.schedule(wait=13, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(schedule=schedule) as theirs:
        for _ in range(15):
            step()
            theirs.step()
    assert sum(event.name == "step" for event in theirs.events()) == 1


if __name__ == "__main__":
    run(main, 2)
