"""SimAI's text workloads: a row per layer, with compute and a collective for each of its passes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from traces.activity.calls import operation
from traces.graph import COLLECTIVES, Node, Trace, TraceError
from traces.importers import files
from traces.importers.assembly import MAX_NODES, checked_world_size
from traces.importers.simai_passes import Layer, Pass, Pipeline, Program
from traces.importers.workloads import Groups, amount, stage_ranks

ROW_FIELDS = 12
ASSUMED_GROUP_SIZE = 2
MOST_COPIED_NODES = 1 << 20  # in a larger job, a stage's ranks are twins of its first
TENSOR, LAST_BOTTOM = "model_parallel_npu_group", "dlrm_last_bottom_layer"
KEYS = (
    *(TENSOR, LAST_BOTTOM, "all_gpus", "ep", "expert_parallel_npu_group"),
    *("pp", "vpp", "ga", "pp_comm", "checkpoints", "checkpoint_initiates", "mode"),
)


@dataclass(frozen=True)
class _Policy:
    model_group: str = "tensor"  # of plain collectives in the forward and input-gradient passes
    data_group: str = "data"  # and in the weight-gradient pass
    overlaps_input_gradients: bool = False


POLICIES = {
    "HYBRID_TRANSFORMER_FWD_IN_BCKWD": _Policy(),
    "HYBRID_TRANSFORMER": _Policy(),
    "DATA": _Policy(),
    "MICRO": _Policy(),
    "MODEL": _Policy("all", "self", True),
    "DISTRIBUTED_INFERENCE": _Policy("all", "self"),
    "HYBRID_DLRM": _Policy("all", "all"),
    "HYBRID_DLRM_ENHANCED": _Policy("all", "all"),
    "HYBRID_DATA_MODEL": _Policy("tensor", "data", True),
    "HYBRID_MODEL_DATA": _Policy("outer tensor", "inner data", True),
    "HYBRID_CUSTOMIZED": _Policy("tensor", "data", True),  # each row names its own
}
# AICB writes an all-gather's output. The other policies are ASTRA-sim's, which writes its input.
AICB_POLICIES = ("HYBRID_TRANSFORMER_FWD_IN_BCKWD", "MICRO")
TWO_DIMENSIONAL = ("HYBRID_DATA_MODEL", "HYBRID_MODEL_DATA", "HYBRID_CUSTOMIZED")


def _policy(name: str) -> _Policy:
    if name not in POLICIES:
        raise TraceError(f"the policy {name[:40]} is not one of {', '.join(POLICIES)}")
    return POLICIES[name]


def _settings(words: Sequence[str], notes: list[str]) -> dict[str, list[int]]:
    """The numbers after each key. ASTRA-sim gives a DLRM's last bottom layer with no key."""
    settings: dict[str, list[int]] = {}
    key = LAST_BOTTOM
    for word, following in zip(words, [*words[1:], "end"], strict=False):
        if not word[0].isalpha():
            settings.setdefault(key, []).append(amount(word, key))
        elif (key := word.lower()) not in KEYS:
            if close := get_close_matches(key, KEYS, 1):
                raise TraceError(f"unknown key {word!r}; did you mean {close[0]}?")
            notes.append(f"The key {word[:40]!r} on the first line is unknown, and ignored.")
        elif following[0].isalpha():
            raise TraceError(f"{word} needs a number")
    return settings


class _Layout:
    """The header: how the ranks divide into tensor, data and expert groups, and into stages."""

    def __init__(self, header: str, notes: list[str]) -> None:
        self.name, *words = re.split(r"[\s:]+", header.strip().rstrip(":"))
        self.policy = _policy(self.name)
        self.settings = _settings(words, notes)
        tensor, stages = self._setting(TENSOR), self._setting("pp")
        if TENSOR not in self.settings and self.name in TWO_DIMENSIONAL:
            tensor = ASSUMED_GROUP_SIZE
            notes.append(
                f"No model-parallel size is given, so it is {tensor}. "
                "Add `model_parallel_NPU_group: N` to the first line."
            )
        experts = self._setting("ep", self._setting("expert_parallel_npu_group"))
        least = tensor * stages * max(experts, ASSUMED_GROUP_SIZE)
        self.groups = Groups(checked_world_size(self._setting("all_gpus", least)))
        replicas, left_over = divmod(self.groups.world_size, tensor * stages)
        if left_over:
            raise TraceError("all_gpus must be a multiple of model_parallel_NPU_group times pp")
        # In AICB's inference workloads the experts are spread over the tensor groups too.
        expert_stride = tensor if replicas % experts == 0 else 1
        self._shapes = {
            "all": (tensor * replicas, 1),
            "self": (1, 1),
            "tensor": (tensor, 1),
            "data": (replicas, tensor),
            "inner data": (replicas, 1),
            "outer tensor": (tensor, replicas),
            "EP": (experts, expert_stride),
            "DP_EP": (tensor * replicas // (expert_stride * experts), expert_stride * experts),
        }
        trains = self.name != "DISTRIBUTED_INFERENCE" and not self._setting("mode", 0)
        self.pipeline = Pipeline(
            stages, self._setting("vpp"), self._setting("ga"), self._setting("pp_comm", 0), trains
        )
        if "all_gpus" not in self.settings:
            notes.append(
                f"No GPU count is given, so it is {least}, the least with data parallelism. "
                "Add `all_gpus: N` to the first line."
            )
        if stages > 1 and not self.pipeline.message_bytes:
            notes.append("Pipeline messages are empty. Add `pp_comm: BYTES` to the first line.")
        if "DLRM" in self.name and LAST_BOTTOM not in self.settings:
            raise TraceError("a DLRM needs `DLRM_LAST_BOTTOM_LAYER: N`")

    def _setting(self, key: str, default: int = 1) -> int:
        return self.settings.get(key, [0])[0] or default

    def _read_pass(self, fields: Sequence[str], plain_group: str) -> Pass:
        compute_ns, written_bytes = amount(fields[0], "a time"), amount(fields[2], "a size")
        name, _, suffix = fields[1].upper().partition("_")
        if name == "NONE":
            return Pass(compute_ns, None, 0)
        op, group = operation(name), suffix or plain_group
        if op is None or op not in COLLECTIVES or group not in self._shapes:
            raise TraceError(
                f"unknown collective {fields[1][:40]!r}; write NONE, ALLREDUCE, ALLGATHER, "
                "REDUCESCATTER, ALLTOALL or BROADCAST, with _EP or _DP_EP for expert groups"
            )
        size, stride = self._shapes[group]
        if not size or self._shapes["all"][0] % (size * stride):
            raise TraceError(f"{group} groups do not fit a pipeline stage's ranks; correct `ep`")
        pieces = size if op == "all_gather" and self.name not in AICB_POLICIES else 1
        node = self.groups.collective(op, written_bytes * pieces, group, size, stride)
        return Pass(compute_ns, node, written_bytes)

    def read_layer(self, line: str) -> Layer:
        fields = line.split()
        names_policy = self.name == "HYBRID_CUSTOMIZED"
        if len(fields) != ROW_FIELDS + names_policy:
            raise TraceError(f"it has {len(fields)} fields, not {ROW_FIELDS + names_policy}")
        policy = _policy(fields[-1]) if names_policy else self.policy
        return Layer(
            fields[0],
            self._read_pass(fields[2:5], policy.model_group),
            self._read_pass(fields[5:8], policy.model_group),
            self._read_pass(fields[8:11], policy.data_group),
            amount(fields[11], "the update time"),
        )


def read_simai(path: Path) -> Trace:
    notes = ["A generated workload: its times are taken as nanoseconds, and no step was measured."]
    with files.reading(path) as file:
        lines = [(number, line) for number, line in enumerate(files.text(file), 1) if line.strip()]
        number, header = lines[0]
        try:
            layout = _Layout(header, notes)
            number, count = lines[1] if len(lines) > 1 else (number + 1, "")
            declared, rows = amount(count.strip(), "the row count"), lines[2:]
            if not 0 < declared <= len(rows):
                raise TraceError(f"it declares {declared} rows but {len(rows)} follow")
            layers = []
            for row in rows[:declared]:
                number, line = row
                layers.append(layout.read_layer(line))
            number = lines[0][0]
            ranks = _ranks(layout, _with_recomputation(layers, layout.settings), notes)
        except TraceError as error:
            raise TraceError(f"line {number}: {error}") from None
    if len(rows) > declared:
        notes.append(
            f"{len(rows) - declared} rows past the declared count are ignored, as in SimAI."
        )
    groups = layout.groups
    if any(len(group.sets[0]) == 1 for group in groups.listed):
        notes.append("Some collectives are in groups of one rank, and so send nothing.")
    written_bytes = sum(
        one.written_bytes
        for layer in layers
        for one in (layer.forward, layer.input_gradient, layer.weight_gradient)
    )
    width = groups.world_size // layout.pipeline.stages
    others = (rank for rank in range(groups.world_size) if rank not in ranks)
    return Trace(
        groups.world_size,
        tuple(groups.listed),
        ranks,
        origin=files.origin("SimAI workload", [path]) | {"bytes_as_written": str(written_bytes)},
        notes=tuple(notes),
        twins={rank: rank - rank % width for rank in others} if len(ranks) > 1 else {},
    )


def _with_recomputation(layers: list[Layer], settings: dict[str, list[int]]) -> list[Layer]:
    """An initiating row first repeats the forward passes since the checkpoint before it."""
    # Each list starts with its length.
    checkpoints = settings.get("checkpoints", [])[1:]
    layers = list(layers)
    for row in settings.get("checkpoint_initiates", [])[1:]:
        first = max((saved for saved in checkpoints if saved <= row), default=None)
        if first is None or row >= len(layers):
            raise TraceError(f"checkpoint_initiates names {row}, which is no row past a checkpoint")
        layers[row] = replace(layers[row], recomputed=[one.forward for one in layers[first:row]])
    return layers


def _ranks(layout: _Layout, layers: list[Layer], notes: list[str]) -> dict[int, tuple[Node, ...]]:
    nodes, pipeline = _without_pipeline(layout, layers), layout.pipeline
    world_size = layout.groups.world_size
    if pipeline.stages == 1:
        return {0: nodes}
    stage_nodes = len(nodes) + 4 * pipeline.chunks * max(pipeline.microbatches, pipeline.stages)
    if stage_nodes * pipeline.stages > MAX_NODES:
        raise TraceError("too many pipeline messages to replay; lower `pp`, `vpp` or `ga`")
    programs = [Program(layout.policy.overlaps_input_gradients) for _ in range(pipeline.stages)]
    for stage, program in enumerate(programs):
        program.stage(layers, pipeline, stage)
    notes.append(
        f"Every stage runs the same rows, as {pipeline.microbatches} microbatches in "
        f"{pipeline.chunks} chunks, on Megatron-LM's schedule."
    )
    is_large = stage_nodes * world_size > MOST_COPIED_NODES
    return stage_ranks([program.finish() for program in programs], world_size, is_large)


def _without_pipeline(layout: _Layout, layers: list[Layer]) -> tuple[Node, ...]:
    program = Program(layout.policy.overlaps_input_gradients)
    if "DLRM" in layout.name:
        last_bottom = layout.settings[LAST_BOTTOM][0]
        if last_bottom >= len(layers) - 1:
            raise TraceError(f"the last bottom layer is {last_bottom}, which leaves no top layer")
        program.data_parallel(layers, last_bottom)
    elif layout.name == "DATA":
        program.data_parallel(layers, None)
    else:
        program.forward(layers)
        if layout.pipeline.trains:
            program.backward(layers)
    return program.finish()
