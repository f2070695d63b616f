"""What SimAI's text workloads and AICB's CSV workloads share."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal, InvalidOperation

from traces.graph import POINT_TO_POINT, Group, Node, Op, TraceError
from traces.importers.assembly import tile

MAX_AMOUNT = 1 << 60


def amount(text: str, what: str) -> int:
    """A count, size or time. Generators write some as floats."""
    try:
        if 0 <= (value := Decimal(text)) <= MAX_AMOUNT:
            return round(value)
    except InvalidOperation:
        pass
    raise TraceError(f"{what} is {text[:40]!r}; write a plain number, 0 or more")


def stage_ranks(
    stages: Sequence[Sequence[Node]], world_size: int, only_first: bool = False
) -> dict[int, tuple[Node, ...]]:
    """Every rank's nodes, or each stage's first rank's. The peers in `stages` are stages."""
    width = world_size // len(stages)
    return {
        stage * width + place: tuple(
            replace(node, peer=node.peer * width + place) if node.op in POINT_TO_POINT else node
            for node in nodes
        )
        for stage, nodes in enumerate(stages)
        for place in range(1 if only_first else width)
    }


class Groups:
    """The job's groups, each of `size` ranks that lie `stride` apart, as in Megatron-LM."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.listed: list[Group] = []
        self._positions: dict[tuple[str, int, int], int] = {}

    def collective(self, op: Op, written_bytes: int, name: str, size: int, stride: int) -> Node:
        if (name, size, stride) not in self._positions:
            self._positions[name, size, stride] = len(self.listed)
            self.listed.append(self._group(name, size, stride))
        # Both formats give an all-gather's whole output, and a barrier a meaningless size.
        size_bytes = {"all_gather": -(-written_bytes // size), "barrier": 0}.get(op, written_bytes)
        return Node(op, size_bytes=size_bytes, group=self._positions[name, size, stride])

    def _group(self, name: str, size: int, stride: int) -> Group:
        if name == "embedding":  # only the first and the last pipeline stage
            stage = range(self.world_size - stride)
            return Group(tuple((rank, rank + stride) for rank in stage))
        if not size or not stride or self.world_size % (size * stride):
            raise TraceError(f"{name} groups of {size} do not fit {self.world_size} ranks evenly")
        return tile(range(0, size * stride, stride), range(self.world_size))
