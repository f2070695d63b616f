"""The ns-3 loop: a Node per endpoint and switch, a NetDevice per port, a Channel per link."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from testbed.engines.calendar import Calendar, make_room, new_calendar, pop, push
from testbed.engines.lookahead import look_ahead
from testbed.errors import ScenarioError
from testbed.jit.bundles import Storage
from testbed.jit.compiler import entry_point
from testbed.jit.numba_internals import address_of
from testbed.model import events
from testbed.model.fabric.tables import DATA
from testbed.model.step import step
from testbed.model.tables import NEVER, NONE, World
from testbed.units import PS_PER_S, PS_PER_US
from topologies.fabric import Fabric, Link

FOREIGN_EVENTS = 1 << 20  # room for users' own events, and those that initialise the devices


def _push(c: Calendar, time_ps: int, code: int) -> int:
    if c.cursor.wheel_count + c.cursor.heap_count >= c.cursor.capacity:
        return 0
    push(c, time_ps, code)
    return 1


def _pop(c: Calendar, w: World) -> int:
    """There is no world yet, or none any more, while ns-3 itself is set up and torn down."""
    found = pop(c)
    if address_of(w):
        look_ahead(c, w)
    return found


def _describe(w: World, packet_id: int) -> int:
    """The packet's size, negated unless it is data."""
    packet = w.packets[packet_id]
    return packet.size_bytes if packet.kind == DATA else -packet.size_bytes


def _delay_ps(link: Link) -> int:
    return round(link.delay_us * PS_PER_US)


def _fluid_links(world: Storage) -> set[int]:
    """Those that fast-forwarded data or its ACKs cross."""
    qps, links = world["qps"][world["streams"]["qp"]], set()
    hops = np.append(qps["data_hop"], qps["ack_hop"])
    while len(rows := world["hops"][hops[hops != NONE]]):
        links.update((rows["port"] // 2).tolist())
        hops = rows["next"]
    return links


@cache
def _load() -> Any:
    """Only two of ns-3's libraries: `from ns import ns` loads all, and takes ten times as long."""
    import cppyy

    spec = importlib.util.find_spec("ns3")
    assert spec and spec.submodule_search_locations
    root = Path(next(iter(spec.submodule_search_locations)))
    cppyy.add_include_path(str(root / "include"))
    for module in ("core", "network"):
        cppyy.load_library(str(next(root.glob(f"lib*/libns3.??-{module}.so"))))
    cppyy.include(str(Path(__file__).with_name("adapter.cc")))
    return cppyy.gbl


def load_ns3() -> None:
    """Load and compile now, so that forked processes need not."""
    _load()
    for function in (step, _push, _pop, _describe):
        entry_point(function)


class Ns3Network:
    """The fabric in ns-3. A `prepare` function gets it before the run, to change or observe it."""

    name = "ns3"

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.calendar = new_calendar(FOREIGN_EVENTS)
        self._kept: list[Callable[..., Any]] = []  # C++ holds no reference to a Python function
        self._pcap_files: dict[Path, Any] = {}
        self.ns3: Any = _load().ns3
        self._adapter = _load().testbed
        model = self._adapter.model
        model.step, model.push, model.pop, model.describe = (
            entry_point(function).address for function in (step, _push, _pop, _describe)
        )
        model.calendar, model.taken = self.calendar.address, self.calendar.address_of("cursor")
        model.tagBits, model.kindShift = events.TAG_BITS, events.KIND_SHIFT
        model.arrival, model.corrupted = events.ARRIVAL, events.CORRUPTED
        self._adapter.Begin()
        self._adapter.AddNodes(fabric.node_count)
        add_link = self._adapter.AddLink
        for link in fabric.links:
            add_link(link.a, link.b, _delay_ps(link))

    def devices(self, link: str | None = None) -> list[Any]:
        """The NetDevices that send on "edge0>agg1" or "edge0-agg1", or all of them by port."""
        ports = self.fabric.find_ports(link) if link else range(len(self.fabric.port_node))
        return [self._adapter.devices[port] for port in ports]

    def listen(self, device: Any, source: str, listener: Callable[[Any], None]) -> None:
        """Call `listener(packet)` from one of a device's trace sources."""
        self._kept.append(listener)
        if not device.Listen(source, listener):
            raise ScenarioError(
                f"no trace source {source!r}; use PhyTxBegin, DataTx, PhyRxEnd or PhyRxDrop"
            )

    def schedule(self, delay_s: float, action: Callable[[], None]) -> Any:
        """Run `action` as an ns-3 event. `ns3.Simulator.Cancel` takes the returned EventId."""
        if not 0 <= delay_s * PS_PER_S < NEVER // 2:
            raise ScenarioError(f"an event cannot be scheduled {delay_s} s from now")
        self._kept.append(action)
        return self._adapter.Schedule(round(delay_s * PS_PER_S), action)

    def write_pcap(self, port: int, path: Path, from_ps: int, until_ps: int) -> None:
        """Write what `port` sends within a window. `encode_frames` supplies the bytes."""
        if path not in self._pcap_files:
            self._pcap_files[path] = self._adapter.OpenPcap(str(path))
        self._adapter.devices[port].WritePcap(self._pcap_files[path], from_ps, until_ps)

    def encode_frames(self, encode: Callable[[int], bytes]) -> None:
        """`encode(packet_id)` gives the frame of a packet that is about to leave."""
        self._kept.append(encode)
        self._adapter.model.frame = encode

    def as_prepared(self) -> tuple[Fabric, frozenset[int]]:
        """The fabric with the channels' delays, and the links that must carry real packets."""
        links, tapped = list(self.fabric.links), set()
        for index in self._adapter.ReadChanges():
            lane = self._adapter.lanes[2 * index]
            if lane.tapped:
                tapped.add(index)
            if lane.delayPs != _delay_ps(links[index]):
                links[index] = replace(links[index], delay_us=lane.delayPs / PS_PER_US)
        return replace(self.fabric, links=tuple(links)), frozenset(tapped)

    def advance(self, world: Storage, room: int) -> bool:
        """Post the outbox and run until the model asks to stop. False if the model raised."""
        make_room(self.calendar, room + FOREIGN_EVENTS)
        model = self._adapter.model
        model.world, model.outbox = world.address, world["outbox"].ctypes.data
        self._adapter.Advance(int(world["run"]["outbox_count"]))
        if model.changed and (refused := _fluid_links(world) & set(self._adapter.ReadChanges())):
            link = self.fabric.port_name(2 * min(refused))
            raise ScenarioError(
                f"an event tapped or changed {link} while messages were fast-forwarded; "
                "listen to it in `prepare`, or pass exact=True"
            )
        return not model.raised

    def close(self) -> None:
        for file in self._pcap_files.values():
            file.Close()
        self._adapter.End()
