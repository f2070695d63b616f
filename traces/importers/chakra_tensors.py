"""Which collectives a kernel waited for, in a Chakra trace that was converted from PyTorch.

The converter keeps no waits between streams, but it keeps each operator's tensors. A kernel cannot
run before a collective that is working on the same memory has ended.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from traces.activity.timeline import Moment

# Its id, storage, offset, elements, bytes an element and device.
TENSOR = re.compile(r"\[\d+, (\d+), (\d+), (\d+), (\d+), ['\"]cuda")


class Extent(NamedTuple):
    storage: int
    start: int  # in bytes
    end: int

    def overlaps(self, other: "Extent") -> bool:
        return self.start < other.end and other.start < self.end


def extents(values: str) -> frozenset[Extent]:
    """The GPU memory that an operator's arguments or results cover."""
    tensors = (map(int, fields) for fields in TENSOR.findall(values))
    return frozenset(
        Extent(storage, offset * width, (offset + count) * width)
        for storage, offset, count, width in tensors
    )


class BusyMemory:
    """The memory that collectives have used, with the end of the last one on each part."""

    def __init__(self) -> None:
        self._ends: dict[int, dict[Extent, Moment]] = defaultdict(dict)

    def hold(self, used: Iterable[Extent], until: Moment) -> None:
        for extent in used:
            self._ends[extent.storage][extent] = until

    def freed(self, wanted: Iterable[Extent]) -> list[Moment]:
        return [
            end
            for extent in wanted
            for held, end in self._ends.get(extent.storage, {}).items()
            if held.overlaps(extent)
        ]
