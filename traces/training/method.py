"""What all methods share. A job's last rank is its server, if it has one, and reports metrics."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from importlib import import_module
from typing import Generic, Self, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from traces.capture import describe
from traces.graph import Decision, TraceError
from traces.training.catalog import Recipe
from traces.training.job import TrainingJob
from traces.training.objective import Objective
from traces.training.options import Options
from traces.training.randomness import draw_cohort, reshuffled_batch, stream

OptionsT = TypeVar("OptionsT", bound=Options)
Metrics = dict[str, float]


class Method(ABC, Generic[OptionsT]):
    """Every rank builds one with the same options and seed, then calls `step` in a loop."""

    x: Tensor  # this rank's weights

    def __init__(self, options: OptionsT, seed: int = 0) -> None:
        self.options, self.seed = options, seed
        self.rank, self.last_rank = dist.get_rank(), dist.get_world_size() - 1
        self.round = 0
        self.decisions: dict[int, Decision] = {}

    @classmethod
    @abstractmethod
    def for_job(cls, job: TrainingJob) -> Self:
        """The method on the harness's model and data."""

    @abstractmethod
    def run_round(self) -> Metrics:
        """One communication round."""

    @abstractmethod
    def predict(self, inputs: Tensor) -> Tensor | None:
        """The job's model applied to `inputs`. All ranks call it; the last gets the answer."""

    def step(self) -> Metrics:
        """Run the next round, and return this rank's figures for it."""
        metrics = self.run_round()
        self.round += 1
        return metrics

    def follow(self, schedule: Sequence[Decision]) -> None:
        """Let a simulated network, not the real one, decide what arrives in time."""
        self.decisions = {each.iteration: each for each in schedule if each.rank == self.rank}

    @classmethod
    def roles(cls, workers: int) -> Sequence[int]:
        """The ranks that a dry run builds. Rank 0 also plays the others, with `rank` changed."""
        return (0,)

    def work_by_rank(self) -> Sequence[Hashable]:
        """For a dry run: a value for each rank, equal wherever rounds compute and send the same.

        Ranks beyond the last value repeat the values in turn.
        """
        return (None,)

    def follow_pilot(self, metrics: Mapping[str, Sequence[float | None]]) -> None:
        """Take the choices that depend on data from a real run's metrics."""

    def close(self) -> None:
        """Finish what is still in flight, before the process group ends."""

    def random(self, purpose: str, *keys: int) -> np.random.Generator:
        """This round's generator for `purpose`, the same on every rank."""
        return stream(self.seed, purpose, self.round, *keys)


def method_of(recipe: Recipe) -> type[Method]:
    module, name = recipe.info.implementation.split(":")
    return getattr(import_module(f"traces.training.methods.{module}"), name)


class DataParallel(Method[OptionsT]):
    """Each rank holds a whole model. All start from the last rank's weights."""

    has_server = False

    def __init__(self, f: Objective, options: OptionsT, seed: int = 0) -> None:
        super().__init__(options, seed)
        self.f, self.x = f, f.x
        self.workers = self.last_rank + 1 - self.has_server
        self.batches_drawn = 0
        options.check(self.workers)
        dist.broadcast(self.x, self.last_rank)

    @classmethod
    def for_job(cls, job: TrainingJob) -> Self:
        return cls(job.objective(), cast(OptionsT, job.options), job.recipe.seed)

    def predict(self, inputs: Tensor) -> Tensor | None:
        return self.f.model(inputs) if self.rank == self.last_rank else None

    def next_batch(self) -> int:
        self.batches_drawn += 1
        return reshuffled_batch(self.seed, self.rank, self.batches_drawn - 1, self.f.batches)

    def mean(self, values: Tensor) -> Tensor:
        total = values.clone()
        dist.all_reduce(total)
        return total.div_(self.last_rank + 1)

    def require_equal_batches(self) -> None:
        count = self.f.batches
        extremes = torch.tensor([count, -count], device=self.x.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        if extremes.sum() != 0:
            raise TraceError(f"{type(self).__name__} needs the same `batches` on every rank")


class ServerMethod(DataParallel[OptionsT]):
    """Workers talk only to the server, which holds the job's model and no data."""

    has_server = True

    def __init__(self, f: Objective, options: OptionsT, seed: int = 0) -> None:
        if dist.get_world_size() < 2:
            raise TraceError(f"{type(self).__name__} needs a server rank and a worker")
        super().__init__(f, options, seed)
        self.server = self.last_rank
        self.is_server = self.rank == self.server
        self.cohort_size = self.workers
        describe(
            pace_rank=self.server,
            fixed_size_reason=f"its server talks to exactly {self.workers} workers; capture it "
            "again with `testbed train METHOD --workers N`, or run more `copies` of the job",
        )

    @classmethod
    def roles(cls, workers: int) -> Sequence[int]:
        return (0, workers)

    def cohort(self) -> list[int]:
        """The workers that compute in this round."""
        return draw_cohort(self.seed, self.round, self.workers, self.cohort_size)

    def work_by_rank(self) -> Sequence[Hashable]:
        return self.work_of_cohort(self.cohort())

    def work_of_cohort(self, cohort: Sequence[int]) -> list[Hashable]:
        """`work_by_rank` for a round in which only these workers compute."""
        members = frozenset(cohort)
        return [*(worker in members for worker in range(self.workers)), members]

    def exchange(
        self, message: Tensor, listeners: Sequence[int], senders: Sequence[int], reply_size: int
    ) -> Tensor:
        """On the server: send `message` out, and return a row from each of `senders`."""
        replies = message.new_empty(len(senders), reply_size)
        transfers = [dist.isend(message, worker) for worker in listeners]
        transfers += [dist.irecv(row, worker) for row, worker in zip(replies, senders, strict=True)]
        for transfer in transfers:
            assert transfer is not None
            transfer.wait()
        return replies
