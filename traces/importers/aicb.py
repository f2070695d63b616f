"""AICB's CSV workloads: the operations of a rank, one after another, per pipeline stage."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from traces.activity.calls import operation
from traces.graph import POINT_TO_POINT, Node, Trace, TraceError
from traces.importers import files
from traces.importers.assembly import MAX_NODES, checked_world_size, unpaired_message
from traces.importers.workloads import Groups, amount, stage_ranks

ASSUMED_RANKS = 2
ABSENT = ("", "none")


@dataclass
class _Stage:
    last_rank: int | None = None
    rows: list[tuple[int, dict[str, str]]] = field(default_factory=list)  # with line numbers


def read_aicb(path: Path) -> Trace:
    notes: list[str] = []
    with files.reading(path) as file:
        stages = _stages(files.text(file))
        job = _Job(stages, notes)
        steps = [job.operations(stage, position) for position, stage in enumerate(stages)]
        ranks = job.ranks(steps)
    rows = [row for _, row in stages[0].rows]
    if not any(node.op == "compute" for node in ranks[0]):
        notes.append("It gives no compute times, so its operations run back to back.")
    trace = Trace(job.groups.world_size, tuple(job.groups.listed), ranks, notes=tuple(notes))
    starts_up = rows[0].get("stage", "").startswith(("init", "warmup")) and trace.iterations > 1
    origin = files.origin("AICB workload", [path])
    return replace(trace, startup_iterations=int(starts_up), origin=origin)


def _stages(lines: Iterable[str]) -> list[_Stage]:
    stages = [_Stage()]
    columns: list[str] = []
    delimiter = ","
    for number, line in enumerate(map(str.lower, lines), 1):
        if not columns and (header := "comm_type" in line and re.search(r"[,;\t]", line)):
            delimiter = header[0]
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
        except csv.Error as error:
            raise TraceError(f"line {number}: {error}") from None
        if "comm_type" in cells:
            columns = cells
        elif re.match(r'[\s"]*\[', line) and (ranks := re.findall(r"rank(\d+)", line)):
            stages.append(_Stage(int(ranks[-1])))
        elif columns and any(cells):
            if len(cells) < len(columns):
                raise TraceError(f"line {number}: it has {len(cells)} of {len(columns)} columns")
            stages[-1].rows.append((number, dict(zip(columns, cells, strict=False))))
    stages = [stage for stage in stages if stage.rows]
    if not stages or not {"comm_group", "msg_size"} <= set(columns):
        raise TraceError("it needs rows under the columns comm_type, comm_group and msg_size")
    return stages


def _word(cell: str) -> str:
    """`dp` for commgroup.dp_group, `all_reduce` for commtype.all_reduce."""
    return cell.rpartition(".")[2].removesuffix("_group")


class _Job:
    def __init__(self, stages: list[_Stage], notes: list[str]) -> None:
        self._sizes = {
            _word(row["comm_group"]): int(row["comm_group_size"])
            for stage in stages
            for _, row in stage.rows
            if row.get("comm_group_size", "").isdecimal()
            and _word(row["comm_type"]) not in ("isend", "irecv")  # these always say 1
        }
        self._tensor = self._sizes.get("tp", 1) or 1
        if self._sizes.get("pp", 1) > len(stages):
            raise TraceError(
                f"it holds {len(stages)} of its {self._sizes['pp']} pipeline stages; import "
                "the text workload that AICB writes for SimAI, which describes all of them"
            )
        if stages[-1].last_rank is not None:
            world_size = stages[-1].last_rank + 1
        elif "all" in self._sizes or "dp" in self._sizes:
            world_size = self._sizes.get("all") or self._sizes["dp"] * self._tensor
        else:
            world_size = ASSUMED_RANKS * self._tensor
            notes.append(
                f"No rank count is given, so it is {world_size}. "
                "Put a line such as `[rank0 ~ rank127]` above the header."
            )
        self.groups = Groups(checked_world_size(world_size))
        self._stages = len(stages)
        self._stage_ranks, left_over = divmod(world_size, len(stages))
        if left_over:
            raise TraceError(f"its {len(stages)} stages do not divide its {world_size} ranks")
        self._experts = self._sizes.get("ep") or max(1, self._stage_ranks // self._tensor)
        groups = {_word(row["comm_group"]) for stage in stages for _, row in stage.rows}
        if "ep" not in self._sizes and groups & {"ep", "ep_tp", "ep_dp"}:
            notes.append(
                f"No expert group size is given, so it is the data-parallel size, {self._experts}. "
                "Write it under comm_group_size in one ep_group row."
            )

    def operations(self, stage: _Stage, position: int) -> list[Node]:
        """A stage's rows as nodes; a peer is still a stage."""
        nodes: list[Node] = []
        for number, row in stage.rows:
            try:
                node, count = self._node(row, position), amount(row.get("count") or "1", "count")
                if len(nodes) + count > MAX_NODES:
                    raise TraceError(f"more than {MAX_NODES:,} operations; shorten the workload")
            except TraceError as error:
                raise TraceError(f"line {number}: {error}") from None
            nodes += [node] * count if node else []
        if not nodes or nodes[-1].op != "iteration_end":
            nodes.append(Node("iteration_end"))
        return nodes

    def _node(self, row: dict[str, str], stage: int) -> Node | None:
        kind = _word(row["comm_type"])
        if kind == "epoch_end":
            return Node("iteration_end")
        if kind == "computation":
            elapsed = row.get("_elapsed_time", "")
            return None if elapsed in ABSENT else Node("compute", (), amount(elapsed, "the time"))
        op = operation(kind.removeprefix("i"))
        if op is None:
            raise TraceError(f"unknown comm_type {row['comm_type'][:40]!r}")
        written_bytes = amount(row["msg_size"], "msg_size")
        if op not in POINT_TO_POINT:
            group = _word(row["comm_group"])
            return self.groups.collective(op, written_bytes, group, *self._shape(group, row))
        step = {"next": 1, "prev": -1}.get(row.get("additional", "").rpartition("_")[2])
        if step is None or self._stages == 1:
            raise TraceError(
                "send/recv needs every pipeline stage, and a direction in `additional`"
            )
        if not 0 <= stage + step < self._stages:
            return None  # AICB skips these too
        return Node(op, size_bytes=written_bytes, peer=stage + step)

    def _shape(self, group: str, row: dict[str, str]) -> tuple[int, int]:
        """The group's size and stride."""
        world_size, tensor, width = self.groups.world_size, self._tensor, self._stage_ranks
        experts = self._experts
        shapes = {
            "all": (world_size, 1),
            "tp": (tensor, 1),
            "dp": (width // tensor, tensor),
            "pp": (self._stages, width),
            "embedding": (2, world_size - width) if self._stages > 1 else (1, 0),
            "ep": (experts, tensor),
            "ep_tp": (experts * tensor, 1),
            "ep_dp": (width // tensor // experts, tensor * experts),
        }
        if group not in shapes:
            raise TraceError(f"unknown comm_group {row['comm_group'][:40]!r}")
        size, stride = shapes[group]
        written = row.get("comm_group_size", "")
        return size if written in ABSENT else amount(written, "comm_group_size"), stride

    def ranks(self, stages: list[list[Node]]) -> dict[int, tuple[Node, ...]]:
        if len(stages) == 1:
            return {0: _chain(stages[0], 0)}
        if sum(map(len, stages)) * self._stage_ranks > MAX_NODES:
            raise TraceError(f"more than {MAX_NODES:,} operations on all ranks; shorten it")
        chains = [_chain(nodes, stage) for stage, nodes in enumerate(stages)]
        ranks = stage_ranks(chains, self.groups.world_size)
        if fault := unpaired_message(ranks):
            raise TraceError(f"{fault}; the stages must come from one run of AICB")
        return ranks


def _chain(operations: Sequence[Node], stage: int) -> tuple[Node, ...]:
    """Make each operation wait for the last. Receives are posted at once, so no send blocks."""
    nodes: list[Node] = []
    last: tuple[int, ...] = ()
    ordered = list(operations)
    for position, (first, second) in enumerate(pairwise(operations)):
        # These are one batch in Megatron-LM: the gradient may come only after the activation left.
        if (first.op, second.op) == ("recv", "send") and first.peer == second.peer > stage:
            ordered[position : position + 2] = second, first
    for node in ordered:
        position = len(nodes)
        nodes.append(node if node.op == "recv" else replace(node, after=last))
        last = {"recv": (*last, position), "iteration_end": ()}.get(node.op, (position,))
    return tuple(nodes)
