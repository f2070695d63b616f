"""Rows that every packet or tick uses must start on a cache line."""

import pytest

from ccalgos.records import CACHE_LINE_BYTES, dtype_of
from testbed.model.tables import FluidPort, Packet, Port, QueuePair, Stream


@pytest.mark.parametrize("record", [Packet, Port, QueuePair, Stream, FluidPort])
def test_a_busy_row_fills_whole_cache_lines(record):
    assert dtype_of(record).itemsize % CACHE_LINE_BYTES == 0
