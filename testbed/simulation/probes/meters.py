"""Bytes sent so far, as packets or as fluid, whose counters lag until its next review."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.jit.bundles import Storage
from testbed.model.fluid.tables import REVIEW_TICKS


def reading_ps(world: Storage, earliest_ps: int) -> int:
    """When to read the meters. Fluid moves in ticks, and between two a link's rate seems wrong."""
    tick_ps = int(world["fluid"]["tick_ps"])
    return -(-(earliest_ps - 1) // tick_ps) * tick_ps + 1 if tick_ps else earliest_ps


def port_bytes(world: Storage) -> NDArray[np.int64]:
    """Per port, data and ACKs."""
    fluid_ports, hops = world["fluid_ports"], world["stream_hops"]
    counted = world["ports"]["sent_bytes"] + fluid_ports["sent_bytes"]
    pending = np.bincount(hops["port"], _uncounted(world, np.arange(len(hops))), len(counted))
    acks = fluid_ports["ack_load"] * (world["fluid"]["ticks"] % REVIEW_TICKS)
    return counted + (pending + acks).astype(np.int64)


def hop_meter(world: Storage, hops: NDArray[np.intp]) -> Callable[[], NDArray[np.float64]]:
    """Reads the data on these sorted hops, in a time that no other hop adds to."""
    fluid_hops = np.flatnonzero(np.isin(world["stream_hops"]["hop"], hops))
    places = np.searchsorted(hops, world["stream_hops"]["hop"][fluid_hops])
    return lambda: (
        world["hops"]["sent_bytes"][hops]
        + np.bincount(places, _uncounted(world, fluid_hops), len(hops))
    )


def _uncounted(world: Storage, fluid_hops: NDArray[np.intp]) -> NDArray[Any]:
    """What has been sent since the review's count, less what still waits at or before each hop."""
    streams, hops = world["streams"], world["stream_hops"]
    own = hops["stream"][fluid_hops]
    pending = (streams["sent"][own] - streams["counted"][own]) * streams["wire_factor"][own]
    earlier = fluid_hops - streams["first_hop"][own]
    for step in range(earlier.max(initial=0)):
        pending[earlier > step] -= hops["backlog"][fluid_hops[earlier > step] - step]
    return pending
