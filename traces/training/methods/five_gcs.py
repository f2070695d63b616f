"""5GCS: accelerated local training with client sampling. A reconstruction.

A primal-dual method: each member of a sampled cohort solves a proximal problem by local steps,
and reports how its dual vector changed.
"""

from math import ceil, log, sqrt

import torch
import torch.distributed as dist
from torch import Tensor

from traces.graph import TraceError
from traces.training.method import Metrics, ServerMethod
from traces.training.objective import Objective
from traces.training.options import FiveGcsOptions, cohort_size


class FiveGcs(ServerMethod[FiveGcsOptions]):
    def __init__(self, f: Objective, options: FiveGcsOptions, seed: int = 0) -> None:
        super().__init__(f, options, seed)
        n, mu, smoothness = self.workers, f.l2, options.smoothness
        if not 0 < mu < smoothness:
            raise TraceError("5GCS needs an objective with 0 < l2 < smoothness")
        self.cohort_size = cohort_size(options.cohort, ceil(n / 2), n)
        kappa, share = smoothness / mu, self.cohort_size / n
        self.gamma = options.step_size or 3 / 16 * sqrt(share / (smoothness * mu))
        self.tau = 1 / (2 * self.gamma * n)
        self.local_step_size = 1 / ((smoothness - mu) / n + self.tau)
        self.local_steps = options.local_steps or ceil(
            (0.75 * sqrt(share * kappa) + 2) * log(4 * kappa)
        )
        self.dual = torch.zeros_like(self.x)  # on the server, the sum of all workers'

    def run_round(self) -> Metrics:
        cohort = self.cohort()
        if self.is_server:
            self.x.sub_(self.dual, alpha=self.gamma).div_(1 + self.gamma * self.f.l2)
            change = self.exchange(self.x, cohort, cohort, len(self.x)).sum(dim=0)
            self.x.sub_(change, alpha=self.gamma * self.workers / self.cohort_size)
            self.dual += change
        elif self.rank in cohort:
            dist.recv(self.x, self.server)
            centre = self.x + self.dual / self.tau
            for _ in range(self.local_steps):
                slope = self.convex_gradient() + self.tau * (self.x - centre)
                self.x.sub_(slope, alpha=self.local_step_size)
            change = self.convex_gradient() - self.dual
            self.dual += change
            dist.send(change, self.server)
        return {}

    def convex_gradient(self) -> Tensor:
        """Of (f - l2 |x|^2 / 2) / n: the server handles the strongly convex part."""
        return (self.f.full_gradient() - self.f.l2 * self.x) / self.workers
