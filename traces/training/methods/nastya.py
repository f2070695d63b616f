"""Nastya (arXiv 2201.11066), with Q-Nastya and DIANA-Nastya (arXiv 2206.07021) as options.

Workers make one reshuffled pass; the server treats their movement as a gradient.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from traces.training.method import Metrics, ServerMethod
from traces.training.objective import Objective
from traces.training.options import NastyaOptions, cohort_size
from traces.training.sparsity import RandK, Shifts


class Nastya(ServerMethod[NastyaOptions]):
    def __init__(self, f: Objective, options: NastyaOptions, seed: int = 0) -> None:
        super().__init__(f, options, seed)
        self.require_equal_batches()
        self.sparsity = RandK(self.x, options.fraction, seed)
        self.shifts = Shifts(self.sparsity, learn=options.shifts)
        self.cohort_size = cohort_size(options.cohort, self.workers, self.workers)
        self.pass_length = options.step_size * f.batches

    def run_round(self) -> Metrics:
        cohort = self.cohort()
        if self.is_server:
            replies = self.exchange(self.x, cohort, cohort, self.sparsity.kept)
            estimates = [
                self.shifts.restore(reply, self.round, worker)
                for worker, reply in zip(cohort, replies, strict=True)
            ]
            step_size = self.options.server_step_size or self.pass_length * self.sparsity.density
            self.x.sub_(torch.stack(estimates).mean(dim=0), alpha=step_size)
        elif self.rank in cohort:
            dist.recv(self.x, self.server)
            dist.send(self.shifts.compress(self.local_pass(), self.round, self.rank), self.server)
        return {}

    def local_pass(self) -> Tensor:
        start = self.x.clone()
        for _ in range(self.f.batches):
            self.x.sub_(self.f.gradient(self.next_batch()), alpha=self.options.step_size)
        return (start - self.x) / self.pass_length
