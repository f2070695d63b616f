"""Flow lists, pinned paths and flow-size distributions in the HPCC simulator's formats."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from topologies.fabric import Fabric, TopologyError
from topologies.rows import Row, declared_rows, next_row, read_rows, read_text

MAX_FLOWS = 5_000_000
MAX_FLOW_BYTES = 10**15
MAX_START_S = 1_000_000

_CONWEAVE_PORT = 100
_PATH_COLUMNS = ["flow", "data_path", "ack_path"]


@dataclass(frozen=True, slots=True)
class FlowRow:
    src: int  # node ids
    dst: int
    priority: int
    dst_port: int
    size_bytes: int
    start_ns: int


def read_flows(path: str | Path, fabric: Fabric) -> list[FlowRow]:
    """The flows of a file, in its order."""
    path = Path(path)
    rows = read_rows(path)
    header = next_row(rows, path, "the number of flows")
    header.expect("number_of_flows")
    count = header.integer(0, "the number of flows", 1, MAX_FLOWS)
    declared = declared_rows(rows, header, count, "flows")
    first = next(declared)
    has_port = len(first.fields) != 5  # ConWeave's files leave it out
    return [_read_flow(row, fabric, has_port) for row in chain([first], declared)]


def _read_flow(row: Row, fabric: Fabric, has_port: bool) -> FlowRow:
    row.expect(f"src dst priority {'dst_port ' * has_port}size_bytes start_seconds")
    src, dst = (row.integer(index, "a host id", 0, fabric.node_count - 1) for index in (0, 1))
    for node in (src, dst):
        if not fabric.is_endpoint[node]:
            raise row.error(f"node {node} is a switch; flows run between hosts")
    if src == dst:
        raise row.error(f"the flow goes from host {src} to itself")
    return FlowRow(
        src,
        dst,
        row.integer(2, "the priority", 0, 7),
        row.integer(3, "the destination port", 0, 65_535) if has_port else _CONWEAVE_PORT,
        row.integer(-2, "the size in bytes", 1, MAX_FLOW_BYTES),
        round(row.number(-1, "the start in seconds", 0, MAX_START_S).scaleb(9)),
    )


def read_paths(
    path: str | Path, fabric: Fabric, flows: Sequence[FlowRow]
) -> list[tuple[list[int], list[int]]]:
    """Per flow, the ports of its data and of its ACKs, from a CSV file of node ids."""
    path = Path(path)
    lines = enumerate(csv.reader(read_text(path).split("\n"), skipinitialspace=True), 1)
    rows = (
        Row(path, n, [c.strip() for c in cells]) for n, cells in lines if "".join(cells).strip()
    )
    paths: dict[int, tuple[list[int], list[int]]] = {}
    try:
        header = next_row(rows, path, "the header")
        if [name.lower() for name in header.fields] != _PATH_COLUMNS:
            raise header.error(f"expected the header '{','.join(_PATH_COLUMNS)}'")
        for row in rows:
            row.expect(" ".join(_PATH_COLUMNS))
            index = row.integer(0, "the flow number", 0, len(flows) - 1)
            if index in paths:
                raise row.error(f"flow {index} is listed twice")
            src, dst = flows[index].src, flows[index].dst
            paths[index] = _ports(row, 1, fabric, src, dst), _ports(row, 2, fabric, dst, src)
    except csv.Error as error:
        raise TopologyError(f"{path}: not a CSV file ({error})") from None
    if missing := set(range(len(flows))) - set(paths):
        raise TopologyError(f"{path}: flow {min(missing)} has no row; every flow needs one")
    return [paths[index] for index in range(len(flows))]


def _ports(row: Row, column: int, fabric: Fabric, src: int, dst: int) -> list[int]:
    what = _PATH_COLUMNS[column]
    ids = Row(row.path, row.line, row.fields[column].split())
    nodes = [ids.integer(i, "a node id", 0, fabric.node_count - 1) for i in range(len(ids.fields))]
    if nodes[:1] != [src] or nodes[-1:] != [dst]:
        raise row.error(f"{what} must lead from node {src} to node {dst}")
    if fabric.is_endpoint[nodes[1:-1]].any() or len(set(nodes)) < len(nodes):
        raise row.error(f"{what} may pass only through switches, and through each once")
    ports = []
    for a, b in pairwise(nodes):
        if not (between := fabric.ports_between(a, b)):
            raise row.error(f"{what} steps from node {a} to node {b}, which no link joins")
        ports.append(between[0])
    return ports


@dataclass(frozen=True)
class SizeDistribution:
    """Flow sizes, uniform between neighbouring points of a cumulative distribution."""

    sizes_bytes: tuple[float, ...]
    fractions: tuple[float, ...]  # from 0 to 1

    @property
    def mean_bytes(self) -> float:
        return float(np.trapezoid(self.sizes_bytes, self.fractions))

    def sample(self, rng: np.random.Generator, n: int) -> NDArray[np.int64]:
        sizes = np.interp(rng.random(n), self.fractions, self.sizes_bytes)
        return np.maximum(1, np.rint(sizes)).astype(np.int64)


def read_size_cdf(path: str | Path) -> SizeDistribution:
    """Rows of a size in bytes and a cumulative share, which ends at 100 or at 1."""
    path = Path(path)
    sizes: list[float] = []
    shares: list[float] = []
    for row in read_rows(path):
        row.expect("size_bytes cumulative_percent")
        size = float(row.number(0, "the size in bytes", 0, MAX_FLOW_BYTES))
        share = float(row.number(1, "the cumulative percentage", 0, 100))
        if sizes and (size < sizes[-1] or share < shares[-1]):
            raise row.error("sizes and cumulative percentages must not decrease")
        sizes.append(size)
        shares.append(share)
    if not shares or shares[-1] not in (1, 100) or not sizes[-1]:
        raise TopologyError(f"{path}: the last row must be the largest size and 100 (percent)")
    # The first row's share belongs to the first size itself.
    return SizeDistribution((sizes[0], *sizes), (0.0, *(share / shares[-1] for share in shares)))
