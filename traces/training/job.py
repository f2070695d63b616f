"""What the harness hands to a method on one rank: data, a model and a device."""

import time
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor, nn

from traces.capture import add_compute
from traces.training.catalog import Recipe
from traces.training.data import Dataset
from traces.training.models import build_model
from traces.training.objective import Objective
from traces.training.options import Options


def stall(seconds: float) -> None:
    """Emulate a slower worker: be late in this run, and in the trace."""
    add_compute(seconds)
    time.sleep(seconds)


@dataclass
class TrainingJob:
    recipe: Recipe
    data: Dataset

    @cached_property
    def options(self) -> Options:
        return self.recipe.parsed_options()

    @property
    def device(self) -> torch.device:
        return torch.device(self.options.device)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.options.dtype)

    def model(self, min_layers: int = 1) -> nn.Sequential:
        torch.manual_seed(self.recipe.seed)
        shape = tuple(self.data.inputs.shape[1:])
        model = build_model(self.options, shape, self.data.classes, min_layers)
        return model.to(self.device, self.dtype)

    def examples(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        inputs, labels = self.data.inputs[numbers], self.data.labels[numbers]
        return inputs.to(self.device, self.dtype), labels.to(self.device)

    def batches(self, share: int, shares: int) -> Tensor:
        return self.data.batches(self.options, share, shares, self.recipe.seed)

    def objective(self, batches: Tensor | None = None) -> Objective:
        """By default on this worker's share. A server gets one too, for its shape alone."""
        workers = self.recipe.workers
        rows = self.batches(dist.get_rank() % workers, workers) if batches is None else batches
        model = self.model()

        def loss(batch: int) -> Tensor:
            inputs, labels = self.examples(rows[batch])
            return nn.functional.cross_entropy(model(inputs), labels)

        return Objective(model, loss, len(rows), self.options.l2)
