"""Rank 0 of 2 on a mock of CUDA and NCCL, which keeps ProcessGroupNCCL's habits.

A synchronous call runs on the current stream and returns no work. An asynchronous one runs on
NCCL's stream, and waiting for it only orders streams. A batch launches one kernel at its end. The
profiler is real; the mock adds CUDA's events to what it saves.
"""

import json
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore

from traces import capture
from traces.capture.in_job import hooks, profiled_recorder

MAIN, NCCL = 7, 20
NCCL_US = 90_000
NO_WORK = dist.Work.boxed(None)

calls = []  # what each call to CUDA does: a list of (stream, kernel or stream to wait for, time)
graph_steps = None
works = []


def cuda(name, steps):
    if graph_steps is not None:
        graph_steps.extend(steps)
        return
    torch.autograd._enable_record_function(True)
    handle = torch.autograd._record_function_with_args_enter(f"{name} {len(calls)}")
    torch.autograd._enable_record_function(not torch.autograd._profiler_enabled())
    torch.autograd._record_function_with_args_exit(handle)
    calls.append(steps)


def kernel(name, stream, length_us):
    cuda("cudaLaunchKernel", [(stream, name, length_us)])


def compute(length_ms):
    kernel("gemm", MAIN, length_ms * 1000)


def stream_wait(stream, other):
    cuda("cudaEventRecord", [])
    cuda("cudaStreamWaitEvent", [(stream, other, 0)])


def on_nccls_stream():
    stream_wait(NCCL, MAIN)
    kernel("ncclDevKernel_Generic", NCCL, NCCL_US)
    works.append(FakeWork())
    return works[-1]


def all_reduce(tensors, group, op, indices, async_op=True, timeout=-1):
    if async_op:
        return tensors, on_nccls_stream().boxed()
    kernel("ncclDevKernel_AllReduce", MAIN, NCCL_US)
    return tensors, NO_WORK


def with_gpu_events(events):
    free_us = defaultdict(float)
    for call in sorted((e for e in events if e["name"].startswith("cuda")), key=lambda e: e["ts"]):
        name, number = call["name"].split()
        link = {"correlation": int(number)}
        call.update(cat="cuda_runtime", name=name, args=link)
        for node, (stream, what, length_us) in enumerate(calls[int(number)], 1):
            args = {**link, "stream": stream}
            if isinstance(what, str):
                start_us = max(free_us[stream], call["ts"] + call["dur"])
                free_us[stream] = start_us + length_us
                args["graph node id"] = node if "Graph" in name else 0
                times = {"ts": start_us, "dur": length_us}
                events.append({**call, "cat": "kernel", "name": what, "args": args, **times})
                continue
            free_us[stream] = max(free_us[stream], free_us[what])
            if "Graph" not in name:
                known = sys.argv[1] == "resolved"
                args["wait_on_stream"] = what if known else -1
                args["wait_on_cuda_event_record_corr_id"] = int(number) - 1 if known else -1
                events.append({**call, "cat": "cuda_sync", "args": args})
    return events


def disable_profiler(disable=torch.autograd._disable_profiler):
    assert graph_steps is None
    result = disable()

    def save(path):
        result.save(path)
        events = json.loads(Path(path).read_text())["traceEvents"]
        Path(path).write_text(json.dumps({"traceEvents": with_gpu_events(events)}))

    return SimpleNamespace(save=save)


class Graph:
    def capture_begin(self):
        global graph_steps
        self.steps = graph_steps = []

    def capture_end(self):
        global graph_steps
        graph_steps = None

    def replay(self):
        cuda("cudaGraphLaunch", self.steps)


library = torch.library.Library("c10d", "IMPL")
with warnings.catch_warnings(action="ignore"):
    library.impl("allreduce_", all_reduce, "CPU")
    library.impl("send", lambda *args: NO_WORK, "CPU")
    library.impl("recv_", lambda *args: NO_WORK, "CPU")
del FakeWork.wait
dist.Work.wait = lambda work: stream_wait(MAIN, NCCL)
torch.autograd._disable_profiler = disable_profiler
torch.cuda.CUDAGraph = Graph
torch.cuda.is_current_stream_capturing = lambda: graph_steps is not None
hooks.carrier_of = lambda keys, group, op: "nccl"
profiled_recorder.RUN_S = 1e-9  # every iteration

dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])


def synchronous():
    compute(1000)
    dist.all_reduce(torch.ones(1))
    compute(500)


def asynchronous():
    compute(1000)
    work = dist.all_reduce(torch.ones(2), async_op=True)
    compute(50)
    work.wait()
    compute(500)


def batch():
    compute(1000)
    dist.irecv(torch.ones(3), 1)
    dist.isend(torch.ones(4), 1)
    work = on_nccls_stream()
    compute(50)
    work.wait()
    compute(500)


def graph_of(*parts):
    graph = Graph()
    graph.capture_begin()
    for part in parts:
        part()
    graph.capture_end()
    return graph


optimizer.step()
part_of_a_step = graph_of(asynchronous)
whole_step = graph_of(synchronous, batch, optimizer.step)
optimizer.step()
for scene in (synchronous, asynchronous, batch, part_of_a_step.replay):
    scene()
    optimizer.step()
whole_step.replay()
whole_step.replay()
if "direct" in sys.argv:
    kernel("ncclDevKernel_AllGather", MAIN, NCCL_US)
    optimizer.step()
if "marked" in sys.argv:
    capture.begin_iterations()
if "two steps" in sys.argv:
    graph_of(synchronous, optimizer.step, synchronous, optimizer.step).replay()
    capture.end_iteration()
