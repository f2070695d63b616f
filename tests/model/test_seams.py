"""Traffic classes and the choice of transport, which no scenario key sets yet."""

import pytest

from testbed.model.events import TAG_MASK
from testbed.model.fabric.tables import FIRST_DATA_CLASS
from testbed.model.transport import any_order, go_back_n
from testbed.plan import transports, world
from testbed.simulation.driver import MAX_PACKETS
from topologies.fabric import MAX_LINKS

SIZE = 10**7
ALONE_NS = 0.08 * SIZE * 4178 / 4096
SMALL_BUFFER = {"network.buffer_mib": 1}


@pytest.fixture
def first_flow_in_a_lower_class(monkeypatch):
    write_ports = world.write_ports

    def with_two_classes(tables, *others):
        tables["qps"]["traffic_class"][0] = FIRST_DATA_CLASS + 1
        write_ports(tables, *others)

    monkeypatch.setattr(world, "write_ports", with_two_classes)


@pytest.mark.usefixtures("first_flow_in_a_lower_class")
@pytest.mark.parametrize("pairs", [[(0, 2), (1, 2)], [(0, 1), (0, 2)]], ids=["switch", "NIC"])
def test_classes_are_served_in_strict_priority(run_flows, pairs):
    flows = [(*pair, SIZE) for pair in pairs]
    results = run_flows(3, [(host, 3) for host in range(3)], flows, "none", overrides=SMALL_BUFFER)
    assert results.flows["fct_ns"].tolist() == pytest.approx([2 * ALONE_NS, ALONE_NS], rel=0.01)
    assert results.runs["drops"][0] == 0


@pytest.mark.usefixtures("first_flow_in_a_lower_class")
def test_a_pause_holds_only_its_own_class(run_flows):
    """The second flow starts while the first, bound for a slow host, has their NIC paused."""
    links, flows = [(0, 3), (1, 3, 1), (2, 3)], [(0, 1, 10**6), (0, 2, SIZE, 100)]
    results = run_flows(3, links, flows, "none", overrides=SMALL_BUFFER)
    assert results.runs["pfc_pauses"][0] > 0 == results.runs["drops"][0]
    assert results.flows["fct_ns"][1] == pytest.approx(ALONE_NS, rel=0.01)


@pytest.mark.parametrize(("transport", "resends"), [(go_back_n, True), (any_order, False)])
def test_the_transport_decides_what_reordering_costs(run_flows, monkeypatch, transport, resends):
    monkeypatch.setattr(transports, "choose_transport", lambda network: transport)
    links = [(0, 2), (1, 3), (2, 4), (4, 3), (2, 5), (5, 3, 100, 3)]
    overrides = {"network.routing": "spray", "network.nack_interval_us": 0}
    (run,) = run_flows(2, links, [(0, 1, 10**5)], "none", overrides=overrides).summary["runs"]
    assert run["drops"] == 0
    assert (run["retransmitted_bytes"] > 0) == resends


def test_a_pause_longer_than_the_timeout_resends_nothing(run_flows):
    overrides = {**SMALL_BUFFER, "network.retransmit_us": 5}
    results = run_flows(2, [(0, 2), (1, 2, 1)], [(0, 1, 10**6)], "reno", overrides=overrides)
    assert results.runs["pfc_pauses"][0] > 0 == results.runs["retransmitted_bytes"][0]


def test_every_row_of_a_full_packet_pool_fits_in_an_event():
    assert MAX_PACKETS + 2 * MAX_LINKS + 8 <= TAG_MASK
