"""A compiled optimiser step inside a range that never closes, until the job is killed."""

import os
import signal

import torch
import torch.distributed as dist

from traces.capture.in_job import profiled_recorder

profiled_recorder.RUN_S = 1e-9  # every iteration
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
weight = torch.ones(4, requires_grad=True)
weight.grad = torch.ones(4)
step = torch.compile(torch.optim.SGD([weight]).step, backend="eager")
step()
with torch.profiler.record_function("epoch"):
    for _ in range(4):
        dist.all_reduce(weight.grad)
        step()
    os.kill(os.getpid(), signal.SIGKILL)
