"""Step time with capture over step time without, for two gloo ranks training with DDP.

    python benchmarks/capture_overhead.py [--rounds N] [--profiler]

Blocks of steps alternate between the two within one job. Times are the CPU time of each whole
process, which other load on the machine disturbs far less than it does the wall clock. A block is
as long as one run of the profiler, and includes starting it, stopping it and saving its profile.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from traces.capture import session
from traces.capture.in_job import active, profiled_recorder
from traces.capture.records.settings import CaptureSettings, Window

RANKS = 2


def workloads() -> dict[str, tuple[nn.Module, torch.Tensor, int | None]]:
    """Each one's model, batch and bucket size in MB (None: DDP's default)."""

    def mlp(width: int, depth: int) -> nn.Module:
        return nn.Sequential(*[nn.Linear(width, width) for _ in range(depth)])

    def transformer() -> nn.Module:
        layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
        return nn.TransformerEncoder(layer, 4)

    return {
        "transformer 3.2M": (transformer(), torch.randn(4, 64, 256), None),
        "transformer 3.2M, 1 MB buckets": (transformer(), torch.randn(4, 64, 256), 1),
        "MLP 2.1M": (mlp(512, 8), torch.randn(64, 512), None),
        "MLP 2.1M, 1 MB buckets": (mlp(512, 8), torch.randn(64, 512), 1),
        "MLP 8K": (mlp(64, 2), torch.randn(32, 64), None),
    }


def cpu_s() -> torch.Tensor:
    """Of this process, and of the ones that it has had process its profiles."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    times_s = [time.process_time(), children.ru_utime + children.ru_stime]
    return torch.tensor(times_s, dtype=torch.float64)


def measure(rank: int, folder: str, rounds: int, use_profiler: bool) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    run_s = profiled_recorder.RUN_S
    profiled_recorder.RUN_S = float("inf")  # a busy machine must not add runs
    settings = CaptureSettings(Path(folder, "trace"), Window(use_profiler=use_profiler), "", "")
    for name, (module, batch, bucket_mb) in workloads().items():
        model = DistributedDataParallel(module, bucket_cap_mb=bucket_mb)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def step_s(
            steps: int, captured: bool, model=model, optimizer=optimizer, batch=batch
        ) -> list[float]:
            if captured:
                session.start(settings)
            start_s = cpu_s()
            for _ in range(steps):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            if captured:
                active.hooks.recorder.close()
            taken_s = cpu_s() - start_s
            session.stop()
            dist.all_reduce(taken_s)
            return (taken_s / RANKS / steps).tolist()

        step_s(3, True)
        steps = min(profiled_recorder.DEFAULT_ITERATIONS, round(run_s / step_s(3, False)[0]))
        plain_s, ratios, beside = [], [], []
        for number in range(rounds):
            order = (False, True) if number % 2 else (True, False)
            times_s = {captured: step_s(steps, captured) for captured in order}
            plain_s.append(times_s[False][0])
            ratios.append(times_s[True][0] / plain_s[-1])
            beside.append(times_s[True][1])
        low, ratio, high = quantiles(ratios, n=4)
        if rank == 0:
            print(
                f"{name:30} step {median(plain_s) * 1e3:6.2f} ms CPU   "
                f"with capture x{ratio:.3f} (quartiles {low:.3f} to {high:.3f})   "
                f"beside the job {median(beside) * 1e3:.1f} ms a step",
                flush=True,
            )
    dist.barrier()
    os._exit(0)  # gloo may abort in an orderly exit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--profiler", action="store_true", help="run the profiler as GPU jobs do")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        mp.spawn(measure, (scratch, options.rounds, options.profiler), RANKS)
