"""The ranks' lines of a trace file. Ranks differ in little but times, so a node is read once."""

import re
from contextlib import suppress
from itertools import compress, count
from operator import not_
from typing import cast

from pydantic import BaseModel, TypeAdapter

from traces.graph import Node

Nodes = tuple[Node, ...]

MOST_REMEMBERED = 1 << 15  # nodes, beyond those of a few ranks
_START = re.compile(rb'\{"rank":(0|[1-9][0-9]*),"nodes":\[\{')
_BETWEEN, _END = b"},{", b"}]}\n"
_DURATION = re.compile(rb'"duration_ns":[1-9][0-9]*')
_PEER = re.compile(rb'"peer":([1-9][0-9]{0,8})')
_NODES = TypeAdapter(Nodes)


class RankLine(BaseModel):
    rank: int
    nodes: Nodes


def outline(line: bytes, blanked_peers: range) -> bytes:
    """With 1 ns for each span, and rank 0 for these peers. It is well formed just if `line` is."""
    line = _DURATION.sub(b'"duration_ns":1', line)
    return _PEER.sub(lambda peer: b'"peer":0' if int(peer[1]) in blanked_peers else peer[0], line)


class LineReader:
    """Equal nodes become one object, and so do the nodes of equal ranks in a row."""

    def __init__(self) -> None:
        self._known: dict[bytes, Node | None] = {}  # by the text between its braces
        self._latest: tuple[bytes, Nodes] | None = None

    def read(self, line: bytes) -> tuple[int, Nodes]:
        """A rank and its nodes. Raises pydantic's `ValidationError`."""
        if (start := _START.match(line)) and line.endswith(_END):
            # A line that cannot be taken apart at its braces is read whole, which names any fault.
            with suppress(ValueError):
                return int(start[1]), self._nodes_in(line[start.end() : -len(_END)])
        whole = RankLine.model_validate_json(line)
        return whole.rank, whole.nodes

    def _nodes_in(self, text: bytes) -> Nodes:
        if self._latest and self._latest[0] == text:
            return self._latest[1]
        pieces = text.split(_BETWEEN)
        if len(self._known) > MOST_REMEMBERED + 4 * len(pieces):
            self._known.clear()
        nodes = list(map(self._known.get, pieces))
        if unknown := list(compress(count(), map(not_, nodes))):
            new = _BETWEEN.join([pieces[position] for position in unknown])
            for position, node in zip(unknown, _NODES.validate_json(b"[{%b}]" % new), strict=True):
                nodes[position] = node
            self._known.update((pieces[position], nodes[position]) for position in unknown)
        self._latest = text, cast(Nodes, tuple(nodes))
        return self._latest[1]
