"""NCCL's choices, trees, channels and PXN, and the keys that fix them."""

import random
from collections import Counter

import pytest

import testbed
from testbed.collectives.group import Group
from testbed.collectives.nccl.tree import tree_edges
from testbed.collectives.nccl.tuning import Tuner
from testbed.collectives.options import Options
from testbed.errors import ScenarioError
from testbed.scenario.schema import Job
from topologies.builders import Star

KIB, MIB = 1 << 10, 1 << 20
LONE_GPUS = {"kind": "star", "hosts": 17, "nic_gbps": 400}
RAIL_ONLY = """8 2 2 2 8 H100
4 5 6 7
0 4 3600Gbps 25ns 0
1 4 3600Gbps 25ns 0
2 5 3600Gbps 25ns 0
3 5 3600Gbps 25ns 0
0 6 400Gbps 500ns 0
2 6 400Gbps 500ns 0
1 7 400Gbps 500ns 0
3 7 400Gbps 500ns 0
"""


@pytest.fixture
def rail_only(tmp_path):
    (tmp_path / "rails.txt").write_text(RAIL_ONLY)
    return {"kind": "file", "path": tmp_path / "rails.txt"}


@pytest.mark.parametrize(
    ("server", "servers", "op", "size_bytes", "keys", "expected"),
    [
        ("dgx-a100", 2, "all_reduce", KIB, {}, "tree ll"),
        ("dgx-a100", 2, "all_reduce", MIB, {}, "tree ll128"),
        ("dgx-a100", 2, "all_reduce", 1024 * MIB, {}, "ring simple"),
        ("dgx-a100", 64, "all_reduce", 32 * MIB, {}, "tree ll128"),
        ("dgx-a100", 1, "all_reduce", 64 * MIB, {}, "ring simple"),
        ("dgx-h100", 1, "all_reduce", 64 * MIB, {}, "nvls simple"),
        ("dgx-h100", 2, "all_reduce", 64 * MIB, {}, "nvls simple"),
        ("dgx-h100", 2, "all_gather", KIB, {}, "ring ll"),
        ("dgx-a100", 2, "all_reduce", KIB, {"all_reduce": "ring"}, "ring ll"),
        ("dgx-a100", 2, "all_reduce", KIB, {"protocol": "simple"}, "tree simple"),
        ("dgx-h100", 1, "all_reduce", 64 * MIB, {"protocol": "ll128"}, "ring ll128"),
    ],
)
def test_the_choice_of_algorithm_and_protocol(server, servers, op, size_bytes, keys, expected):
    group = Group(Star(hosts=servers, server=server).build(), range(8 * servers))
    choice = Tuner(group, Options.of(Job(trace="ddp", **keys))).choose(op, size_bytes)
    assert f"{choice.algorithm} {choice.protocol.name}" == expected


@pytest.mark.parametrize("servers", [2, 3, 8, 13, 36])
def test_the_two_trees_span_the_servers_and_share_the_work(servers):
    trees = [tree_edges(servers, tree) for tree in range(2)]
    for edges in trees:
        unvisited = set(range(servers))
        for child, parent in edges:  # from the leaves up
            unvisited.remove(child)
            assert parent in unvisited
        assert len(unvisited) == 1
    if servers % 2 == 0:
        assert max(Counter(parent for edges in trees for _, parent in edges).values()) <= 2


def test_the_in_order_tree_keeps_most_edges_under_one_leaf():
    edges = tree_edges(36, 0) + tree_edges(36, 1)
    assert (len(edges), sum(child // 12 != parent // 12 for child, parent in edges)) == (70, 14)


@pytest.mark.parametrize(("protocol", "share"), [("simple", 1), ("ll128", 120 / 128), ("ll", 0.5)])
@pytest.mark.parametrize(
    ("op", "algorithm", "inputs"),
    [
        ("all_reduce", "ring", 8),
        ("all_reduce", "tree", 8),
        ("all_reduce", "halving-doubling", 8),
        ("all_gather", "auto", 20),
        ("reduce_scatter", "auto", 4),
        ("broadcast", "auto", 4),
    ],
)
def test_five_ranks_send_their_payload_and_its_flags(
    operate, op, algorithm, inputs, protocol, share
):
    job = {"ranks": 5, "all_reduce": algorithm, "protocol": protocol}
    delivered_bytes = operate(op, 240_000, job, topology=LONE_GPUS).runs["delivered_bytes"][0]
    assert delivered_bytes == pytest.approx(inputs * 240_000 / share, rel=1e-4)


@pytest.mark.parametrize(
    ("size_bytes", "keys", "per_nic", "nics"),
    [
        (16 * MIB, {}, 2, 8),
        (16 * MIB, {"channels_per_nic": 1}, 1, 8),
        (16 * MIB, {"channels": 3, "qps_per_peer": 2}, 4, 3),
        (64, {}, 1, 1),
    ],
)
def test_channels(operate, size_bytes, keys, per_nic, nics):
    messages = operate("all_reduce", size_bytes, {"all_reduce": "ring", **keys}).tables["messages"]
    assert messages.groupby("src")["qp"].nunique().tolist() == [per_nic] * 2 * nics


def test_each_cost_can_be_fixed(time_us):
    """The trees of two servers have 14 hops inside servers and two between them."""
    free = {"launch_us": 0, "server_hop_us": 0, "network_hop_us": 0, "all_reduce": "tree"}
    least_us = time_us("all_reduce", 8, free)
    assert least_us == pytest.approx(4, abs=0.2)
    for key, times in (("launch_us", 1), ("server_hop_us", 14), ("network_hop_us", 2)):
        assert time_us("all_reduce", 8, free | {key: 3}) - least_us == pytest.approx(
            3 * times, abs=0.01
        )


@pytest.mark.parametrize(
    ("senders", "keys", "channel_kib"),
    [(2, {}, 8 * 128), (8, {}, 4 * 128), (16, {}, 2 * 128), (16, {"in_flight_kib": 512}, 512)],
)
def test_the_bound_on_bytes_in_flight_is_an_incasts_queue(operate, senders, keys, channel_kib):
    """The peers on each of two channels share 16 steps, and none gets more than eight."""
    runs = operate("gather", 8 * MIB, {"ranks": senders + 1, **keys}, topology=LONE_GPUS).runs
    in_flight_bytes = senders * 2 * channel_kib * KIB
    assert runs["peak_queue_bytes"][0] == pytest.approx(in_flight_bytes, rel=0.03)


@pytest.mark.parametrize("pxn", [True, False])
def test_pxn_keeps_an_all_to_all_on_its_rails(operate, pxn):
    rails = {"kind": "rail-optimised", "groups": 1, "servers_per_group": 2}
    results = operate("all_to_all", MIB, {"pxn": pxn}, topology=rails)
    assert results.tables["links"]["link"].str.contains("spine").any() != pxn
    assert results.runs["delivered_bytes"][0] == 8 * MIB


def test_an_all_to_all_on_rails_alone_fills_the_nics(time_us, rail_only):
    short_us, long_us = (
        time_us("all_to_all", mib * MIB, {"ranks": 4}, topology=rail_only) for mib in (16, 32)
    )
    assert 171 < short_us < 220
    assert long_us - short_us == pytest.approx(175, rel=0.02)
    with pytest.raises(ValueError, match="cannot reach"):
        time_us("all_to_all", MIB, {"ranks": 4, "pxn": False}, topology=rail_only)


@pytest.mark.parametrize("op", ["all_reduce", "broadcast", "all_to_all", "gather"])
def test_gpus_of_different_rails_reach_each_other(operate, rail_only, op):
    job = {"ranks": 2, "placement": [0, 3]}
    assert operate(op, MIB, job, topology=rail_only).runs["delivered_bytes"][0] >= MIB


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"all_reduce": "nvls"}, "needs an H100"),
        ({"all_reduce": "nvls", "protocol": "ll"}, "only the simple protocol"),
        ({"collectives": "ideal", "pxn": False}, "pxn is NCCL's"),
        ({"protocol": "fast"}, "ll128"),
    ],
)
def test_keys_that_cannot_apply(operate, keys, message):
    with pytest.raises(ScenarioError, match=message):
        operate("all_reduce", MIB, keys)


def test_both_loops_agree(needs_ns3):
    keys = {"topology.server": "dgx-h100", "topology.ports_per_nic": 2, "network.routing": "spray"}
    native, in_ns3 = (
        testbed.collective(sizes_bytes=[KIB, 4 * MIB], ranks=24, overrides=keys, engine=engine)
        for engine in ("native", "ns3")
    )
    assert native.equals(in_ns3)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_keys_finishes_on_uneven_groups(operate, seed):
    draw = random.Random(seed)
    topology = {
        "hosts": 3,
        "server": "dgx-h100",
        "nics_per_server": draw.choice([1, 3, 8]),
        "ports_per_nic": draw.choice([1, 2]),
    }
    gpus = draw.sample(range(24), draw.choice([2, 5, 20]))
    job = {
        "ranks": len(gpus),
        "placement": gpus,
        "all_reduce": draw.choice(["auto", "ring", "tree", "nvls", "halving-doubling"]),
        "channels_per_nic": draw.choice([1, 2, 5]),
        "qps_per_peer": draw.choice([1, 3]),
        "in_flight_kib": draw.choice([None, 1, 100]),
        "pxn": draw.choice([True, False]),
    }
    op = draw.choice(["all_reduce"] * 4 + ["all_gather", "reduce", "all_to_all", "scatter"])
    size_bytes, routing = draw.choice([24, 5001, 700_001]), draw.choice(["ecmp", "spray"])
    results = operate(op, size_bytes, job, topology=topology, network={"routing": routing})
    sent_bytes = results.tables["messages"]["size_bytes"].sum()
    assert results.runs["delivered_bytes"][0] == sent_bytes
    assert (sent_bytes > 0) == (len({gpu // 8 for gpu in gpus}) > 1)
