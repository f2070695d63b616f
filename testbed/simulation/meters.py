"""Bytes sent so far, as packets or as fluid, whose counters lag until its window closes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.jit.bundles import Storage
from testbed.model.fluid.tables import WINDOW_TICKS


def port_bytes(world: Storage) -> NDArray[np.int64]:
    """Per port, data and ACKs."""
    counted = world["ports"]["sent_bytes"] + world["pools"]["sent_bytes"]
    pending = _uncounted(world, slice(None), world["legs"]["port"], len(counted))
    acks = world["pools"]["ack_load"] * (world["fluid"]["ticks"] % WINDOW_TICKS)
    return counted + (pending + acks).astype(np.int64)


def hop_meter(world: Storage, hops: NDArray[np.intp]) -> Callable[[], NDArray[np.float64]]:
    """Reads the data on these sorted hops, in a time that no other hop adds to."""
    legs = np.flatnonzero(np.isin(world["legs"]["hop"], hops))
    places = np.searchsorted(hops, world["legs"]["hop"][legs])
    return lambda: world["hops"]["sent_bytes"][hops] + _uncounted(world, legs, places, len(hops))


def _uncounted(world: Storage, legs: Any, places: NDArray[Any], rows: int) -> NDArray[Any]:
    streams, own = world["streams"], world["legs"]["stream"][legs]
    pending_bytes = streams["window_bytes"][own] * streams["wire_factor"][own]
    return np.bincount(places, pending_bytes, rows)
