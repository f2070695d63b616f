"""LOSCAR-SGD (Maziane, Mahran, Maranjyan and Richtárik, arXiv 2605.20866).

Workers average a random subset of coordinates, and keep stepping while the average is in flight.
"""

import time
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from traces.capture import repeat_until
from traces.training.job import TrainingJob, stall
from traces.training.method import DataParallel, Metrics
from traces.training.objective import Objective
from traces.training.options import LoscarOptions
from traces.training.sparsity import RandK

TIMED_STEPS = 7


class Loscar(DataParallel[LoscarOptions]):
    def __init__(self, f: Objective, options: LoscarOptions, seed: int = 0) -> None:
        super().__init__(f, options, seed)
        self.sparsity = RandK(self.x, options.fraction, seed)
        self.step_time = options.step_time(self.rank)
        self.steps_before = options.periods * options.period(self.workers) // self.step_time
        self.stall_s = self.step_s = 0.0

    def run_round(self) -> Metrics:
        x, merge = self.x, self.options.merge
        for _ in range(self.steps_before):
            self.local_step()
        mask = self.sparsity.mask(self.round)
        sent = x[mask]
        total = sent.clone()
        in_flight = dist.all_reduce(total, async_op=True)
        overlap_steps = 0 if merge == "blocking" else self.overlap(in_flight)
        in_flight.wait()
        mean = total / self.workers
        x[mask] = mean + (x[mask] - sent) if merge == "corrected" else mean
        return {"overlap_steps": overlap_steps}

    def overlap(self, in_flight: dist.Work) -> int:
        if self.options.overlap == "adaptive":
            decided = self.decisions.get(self.round)
            return repeat_until(
                in_flight,
                self.local_step,
                max_passes=self.options.max_overlap_steps,
                passes=decided.passes if decided else None,
                pass_s=self.step_s,
            )
        steps = self.options.delay // self.step_time
        for _ in range(steps):
            self.local_step()
        return steps

    def local_step(self) -> None:
        self.x.sub_(self.f.gradient(self.next_batch()), alpha=self.options.step_size)
        if self.stall_s:
            stall(self.stall_s)

    def predict(self, inputs: Tensor) -> Tensor | None:
        with self.f.at(self.mean(self.x)):
            return super().predict(inputs)

    @classmethod
    def for_job(cls, job: TrainingJob) -> Self:
        """The harness's workers are equally fast, so it slows each down to its step time."""
        method = super().for_job(job)
        times = torch.tensor([method.time_a_step() for _ in range(TIMED_STEPS)], device=job.device)
        tick_s = method.mean(times.median()).item()
        method.stall_s = (method.step_time - 1) * tick_s
        method.step_s = method.step_time * tick_s
        return method

    def time_a_step(self) -> float:
        # Ranks may share a core, but each has a GPU to itself; `item` waits for it.
        clock = time.perf_counter if self.x.is_cuda else time.thread_time
        start = clock()
        self.f.gradient(0)[0].item()
        return clock() - start
