"""Trains a named model on random data, in bfloat16. Start it with torchrun, or capture it dry."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from traces.training.architectures.build import cross_entropy
from traces.training.parallel import tensor
from traces.training.parallel.layout import ModelJob
from traces.training.parallel.stage import Meshes, on_gpu, own_stage, shard, shares_embedding

ITERATIONS = 4  # two of start-up under DDP, and two that are alike
GRADIENT_LIMIT = 1.0

Loss = Callable[[Tensor, Tensor], Tensor]


def examples(job: ModelJob, micro_batches: int) -> tuple[Tensor, Tensor]:
    size, count = job.size, micro_batches * (job.batch or 1)
    if size.family != "resnet":
        ids = torch.randint(size.vocabulary, (count, size.sequence), device="cuda")
        return ids, ids
    pixels = torch.randn(count, size.sequence, size.sequence, 3, device="cuda")
    return pixels.permute(0, 3, 1, 2), torch.randint(size.vocabulary, (count,), device="cuda")


def accumulate(model: Any, job: ModelJob, loss: Loss) -> None:
    """Only the last micro-batch sends gradients, unless each rank keeps just a shard of them."""
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
    for left in reversed(range(job.micro_batches or 1)):
        inputs, labels = examples(job, 1)
        if not is_ddp:
            model.set_requires_all_reduce(not left)
        with model.no_sync() if is_ddp and left else nullcontext():
            with torch.autocast("cuda", torch.bfloat16, enabled=is_ddp):
                value = loss(model(inputs).float(), labels)
            value.backward()


def pipeline(model: nn.Sequential, job: ModelJob, meshes: Meshes, loss: Loss) -> Callable[[], None]:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    place, count = meshes.main.get_local_rank("stage"), job.micro_batches or 1
    device = torch.device("cuda", torch.cuda.current_device())
    stage = PipelineStage(model, place, job.pipeline, device, group=meshes.main.get_group("stage"))
    schedule = Schedule1F1B(stage, count, loss_fn=lambda out, labels: loss(out.float(), labels))
    ends = None
    if shares_embedding(job):
        pairs = meshes.main.mesh[[0, -1]].flatten(1).T.tolist()
        ends, _ = dist.new_subgroups_by_enumeration(pairs)

    def run() -> None:
        inputs, labels = examples(job, count)
        schedule.step(*[inputs] * stage.is_first, target=labels, return_outputs=False)
        if ends and (stage.is_first or stage.is_last):
            layers: Any = model
            shared = layers[0].tokens if stage.is_first else layers[-1].output
            dist.all_reduce(local(shared.weight.grad), group=ends)

    return run


def local(values: Any) -> Any:
    return values.to_local() if isinstance(values, DTensor) else values


@torch.no_grad()
def clip(model: nn.Module, is_split: bool) -> None:
    gradients = [local(weight.grad) for weight in model.parameters()]
    square = nn.utils.get_total_norm(gradients).square()
    if is_split:
        dist.all_reduce(square)
    factor = (GRADIENT_LIMIT / square.sqrt()).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factor)


def main() -> None:
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    job = ModelJob.from_words(sys.argv[1:], dist.get_world_size())
    meshes, is_vision = Meshes(job), job.size.family == "resnet"
    stage = own_stage(job, meshes)
    is_split = job.data != "ddp" or job.replicas < job.ranks or bool(job.size.experts)
    if is_split:
        shard(stage, job, meshes)
    on_gpu(stage, job)
    model: nn.Module = stage
    if not is_split:
        if is_vision:
            stage.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        model = nn.parallel.DistributedDataParallel(stage, gradient_as_bucket_view=True)
    loss: Loss = cross_entropy
    if job.tensor > 1:
        loss = partial(tensor.cross_entropy, group=meshes.main.get_group("tensor"))
    passes = partial(accumulate, model, job, loss)
    run = pipeline(stage, job, meshes, loss) if job.pipeline > 1 else passes
    # One call steps weights of only one mesh, and plans for a time quadratic in their number.
    owners: dict[Any, nn.Module] = {
        weight: layer for layer in stage for weight in layer.parameters()
    }
    groups: dict[Any, list[Tensor]] = {}
    for weight, layer in owners.items():
        groups.setdefault(is_split and (layer, weight.device_mesh), []).append(weight)
    kind = partial(torch.optim.SGD, momentum=0.9) if is_vision else torch.optim.AdamW
    optimizer = kind([{"params": weights} for weights in groups.values()], 1e-4, fused=True)
    for _ in range(ITERATIONS):
        run()
        if not is_vision:
            clip(model, is_split)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
