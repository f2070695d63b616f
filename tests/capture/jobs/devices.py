"""A torchrun script for any device and back end: devices.py DEVICE BACKEND RESULT SCENE...

Each scene takes STEPS iterations.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS = 6
WIDTH = 512

kind, backend, result, *scenes = sys.argv[1:]
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device(kind)
if kind == "cuda":
    device = torch.device("cuda", rank if backend == "nccl" else 0)
    torch.cuda.set_device(device)
    for _ in range(2):  # the first loads the kernel
        began = time.perf_counter()
        torch.cuda._sleep(100_000_000)
        torch.cuda.synchronize()
    cycles_per_s = 100_000_000 / (time.perf_counter() - began)
dist.init_process_group(backend)
torch.manual_seed(0)
message = torch.zeros(1000, device=device)
models = []


def busy(seconds):
    """On a GPU this returns at once, so only GPU times can show it."""
    if kind == "cuda":
        torch.cuda._sleep(round(seconds * cycles_per_s))
    else:
        time.sleep(seconds)


def layers():
    models.append(torch.nn.Sequential(*[torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(3)]))
    return models[-1].to(device)


def training(model, forward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.full((16, WIDTH), rank + 1.0, device=device)

    def step():
        optimizer.zero_grad()
        (forward or model)(batch).square().mean().backward()
        optimizer.step()

    return step


def with_update(body):
    weight = torch.zeros(1, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight])
    return lambda: (body(), optimizer.step())


def ddp():
    return training(DistributedDataParallel(layers(), bucket_cap_mb=1))


def fsdp():
    model, mesh = layers(), init_device_mesh(kind, (world_size,))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return training(model)


def overlap():
    def body():
        busy(0.02)
        work = dist.all_reduce(message, async_op=True)
        busy(0.04)
        work.wait()
        busy(0.02)

    return with_update(body)


def straggler():
    def body():
        time.sleep(0.5 * (rank == 0))
        dist.all_reduce(message)
        message.sum().item()

    return with_update(body)


def exchange():
    def body():
        other, received = 1 - rank, torch.empty_like(message)
        (dist.recv if rank else dist.send)(message, other)
        batch = [dist.P2POp(dist.irecv, received, other), dist.P2POp(dist.isend, message, other)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        busy(0.02)

    return with_update(body)


def compiled():
    """On a GPU, CUDA graphs that torch.compile records."""
    model = layers()

    def forward(batch):
        hidden = model[0](batch)
        summed = batch * 2
        dist.all_reduce(summed)
        return model[2](model[1](hidden + summed))

    options = {"mode": "reduce-overhead"} if kind == "cuda" else {"backend": "aot_eager"}
    return training(model, torch.compile(forward, **options))


def graph():
    """The whole step in one CUDA graph, recorded in the second iteration."""
    step, recorded, calls = overlap(), None, 0

    def replay():
        nonlocal recorded, calls
        calls += 1
        if calls == 2 and kind == "cuda":
            torch.cuda.synchronize()
            recorded = torch.cuda.CUDAGraph()
            with torch.cuda.graph(recorded, capture_error_mode="thread_local"):
                step()
        (recorded.replay if recorded else step)()

    return replay


for scene in scenes:
    run_step = globals()[scene]()
    for _ in range(STEPS):
        run_step()
    del run_step  # NCCL cannot shut down while a graph holds its kernels
torch.compiler.reset()
if rank == 0 and scenes[0] == "ddp":
    torch.save([weight.detach().cpu() for weight in models[0].parameters()], result)
dist.barrier()
dist.destroy_process_group()
