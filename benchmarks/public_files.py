"""The readers against public files that this repository does not hold.

    PUBLIC_FILES=FOLDER pytest benchmarks/public_files.py

reference/public-files.md says what FOLDER holds.
"""

import gzip
import json
import os
from collections import Counter
from pathlib import Path

import pytest

from tests.capture.test_capture_against_importer import assert_both_paths_agree
from topologies.files import read_topology
from topologies.flow_files import read_size_cdf
from traces.activity import rank_activity
from traces.graph import POINT_TO_POINT, TraceError
from traces.importers import import_trace, is_importable
from traces.summary import critical_path_ns, summarise


@pytest.fixture(scope="session")
def samples():
    return Path(os.environ["PUBLIC_FILES"])


@pytest.mark.parametrize(
    ("name", "world_size", "captured", "counts", "total_bytes", "steps_us"),
    [
        (
            "a100-ddp-2rank",
            2,
            1,
            {"all_reduce": 15, "broadcast": 6},
            307_323_096,
            [222442.191, 219726.905, 224936.243],
        ),
        (
            "a100-16rank",
            16,
            1,
            {"all_to_all": 55, "all_reduce": 10, "reduce_scatter": 10, "all_gather": 10},
            9_784_271_084,
            [209748, 216483, 216119, 215467, 216216],
        ),
        (
            "sampled-128rank",
            128,
            1,
            {"all_to_all": 4, "all_reduce": 4, "all_gather": 2},
            1_198_000_892,
            [607312, 622928],
        ),
        (
            "sampled-128rank/sampled_rank-1.json.gz",
            128,
            1,
            {"all_to_all": 4, "all_reduce": 4, "all_gather": 2},
            1_063_603_656,
            [607904, 630639],
        ),
        ("v100-dlrm-8rank", 8, 8, {"all_reduce": 3, "all_to_all": 5}, 2_549_700, [19901]),
    ],
)
def test_profiles(samples, name, world_size, captured, counts, total_bytes, steps_us):
    trace = import_trace([samples / "kineto" / name])
    summary = summarise(trace)
    assert (summary["ranks"], len(trace.ranks)) == (world_size, captured)
    assert {op: totals["count"] for op, totals in summary["operations"].items()} == counts
    assert summary["collective_bytes"] == total_bytes
    assert trace.metrics["measured_step_s"] == pytest.approx([us / 1e6 for us in steps_us])
    assert "/" not in trace.origin["files"]
    if name.startswith(("a100", "v100")):
        assert name[:4].upper() in trace.origin["hardware"]


def sample_activity(path):
    profile = json.loads(gzip.decompress(path.read_bytes()))
    info = profile["distributedInfo"]
    return rank_activity(profile["traceEvents"], rank=info["rank"], world_size=info["world_size"])


@pytest.mark.parametrize("folder", ["a100-ddp-2rank", "v100-dlrm-8rank"])
def test_the_critical_path_is_the_measured_step(samples, folder):
    for path in (samples / "kineto" / folder).iterdir():
        activity = sample_activity(path)
        predicted_ns = critical_path_ns(activity.nodes, activity.communication_ns)
        assert predicted_ns == pytest.approx(activity.step_ns, rel=0.001)
        if folder == "a100-ddp-2rank":
            assert sum(activity.communication_ns.values()) == 46_876_493


def test_the_critical_path_holds_when_the_gpu_is_most_of_a_step_behind(samples):
    activity = sample_activity(samples / "kineto/a100-16rank/rank-0.json.gz")
    predicted_ns = critical_path_ns(activity.nodes, activity.communication_ns)
    assert sum(predicted_ns) == pytest.approx(sum(activity.step_ns), rel=0.005)


def test_waiting_for_slower_ranks_is_not_compute(samples):
    ranks = [sample_activity(path) for path in sorted(samples.glob("kineto/v100-dlrm-8rank/*"))]
    assert [sum(ranks[r].communication_ns.values()) for r in (1, 7)] == [11_336_000, 1_746_000]
    # The measured steps range from 12.5 to 19.9 ms, though all ranks do the same work.
    for activity in ranks:
        assert critical_path_ns(activity.nodes, {}) == pytest.approx([12_509_000], rel=0.1)


@pytest.mark.parametrize(
    ("pattern", "world_size", "messages"),
    [
        ("a100-ddp-2rank/rank-0.*", 2, 21),
        ("a100-16rank/rank-0.*", 16, 85),
        ("v100-dlrm-8rank/worker0_*", 8, 8),
        ("sampled-128rank/sampled_rank-0.*", 128, 10),
    ],
)
def test_the_live_path_agrees_with_the_importer(
    samples, pattern, world_size, messages, tmp_path, monkeypatch
):
    path = next((samples / "kineto").glob(pattern))
    events = json.loads(gzip.decompress(path.read_bytes()), strict=False)["traceEvents"]
    assert_both_paths_agree(events, world_size, messages, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("name", "ranks", "operations"),
    [
        ("pytorch-ddp", 2, {"all_reduce": (5, 102_228_128), "broadcast": (2, 212_904)}),
        ("all-reduce-8", 8, {"all_reduce": (1, 1_048_576)}),
        ("all-to-all-4", 4, {"all_to_all": (1, 1_048_576)}),
        ("ring-sendrecv-8", 8, {"send": (14, 1_835_008), "recv": (14, 1_835_008)}),
    ],
)
def test_chakra_files(samples, name, ranks, operations):
    summary = summarise(import_trace([samples / "chakra" / name]))
    assert summary["ranks"] == ranks
    assert {op: (t["count"], t["bytes"]) for op, t in summary["operations"].items()} == operations
    assert any("1277 dependencies" in note for note in summary["notes"]) == (name == "pytorch-ddp")


def test_a_ring_that_sends_first_cannot_deadlock(samples):
    nodes = import_trace([samples / "chakra/ring-sendrecv-8"]).ranks[0]
    assert {(n.peer, n.after) for n in nodes if n.op == "recv"} == {(7, ())}
    assert {n.peer for n in nodes if n.op == "send"} == {1}


@pytest.mark.parametrize(
    ("pattern", "ranks", "collectives", "written_bytes", "compute_ns"),
    [
        ("G13B*.txt", 16, 174, 16_719_585_296, 208_196_033),
        ("L7B*.txt", 2, 13, 1_893_281_614, 322_662_512),
        ("all_to_all.txt", 2, 19, 2_147_479_552, 57),
        ("microAllReduce.txt", 8, 2, 83_886_080, 1_112_004),
        ("workload_analytical.txt", 9216, 3540, 349_722_230_800, 4_542_795_477),
    ],
)
def test_text_samples(samples, pattern, ranks, collectives, written_bytes, compute_ns):
    trace = import_trace(list((samples / "simai").glob(pattern)))
    assert (trace.world_size, summarise(trace)["collectives"]) == (ranks, collectives)
    nodes = [node for node in trace.first_rank if node.op not in POINT_TO_POINT]
    assert sum(node.duration_ns for node in nodes if node.name != "update") == compute_ns
    # The file gives an all-gather's output, and the trace its input.
    pieces = [len(trace.groups[n.group].sets[0]) if n.op == "all_gather" else 1 for n in nodes]
    whole_bytes = sum(n.size_bytes * count for n, count in zip(nodes, pieces, strict=True))
    assert whole_bytes == pytest.approx(written_bytes, abs=400)


def test_csv_sample(samples):
    summary = summarise(import_trace(list((samples / "simai").glob("*.csv"))))
    assert (summary["ranks"], summary["iterations"]) == (128, 2)
    assert summary["operations"] == {
        "broadcast": {"count": 291, "bytes": 13_476_831_232},
        "all_reduce": {"count": 8, "bytes": 13_476_831_233},
        "all_gather": {"count": 6, "bytes": 13_476_831_744 // 128},
        "barrier": {"count": 1, "bytes": 0},
    }


def test_a_congestion_notification_is_not_data(samples):
    with pytest.raises(TraceError, match="no RoCEv2 or TCP data"):
        import_trace([samples / "roce/cnp-connectx4lx.pcap"])


def test_samples_that_are_not_traces(samples):
    for path in samples.glob("flight-recorder/*/*"):
        with pytest.raises(TraceError, match="flight-recorder"):
            import_trace([path])
    assert not any(map(is_importable, [*samples.glob("hpcc/*"), *samples.glob("simai/Spectrum*")]))


def test_topology_files(samples):
    with pytest.warns(UserWarning, match="65 links are declared"):
        assert len(read_topology(samples / "hpcc/topology.txt").endpoints) == 65
    fat = read_topology(samples / "hpcc/fat.txt")
    assert Counter(link.rate_gbps for link in fat.links) == {100: 320, 400: 160}
    sizes = read_size_cdf(samples / "hpcc/WebSearch_distribution.txt")
    assert sizes.mean_bytes == pytest.approx(1_711_250)
    simai = read_topology(samples / "simai/Spectrum-X_128g_8gps_100Gbps_A100")
    assert simai.server_of == tuple(gpu // 8 for gpu in range(128))
    assert (simai.node_count, len(simai.links), simai.server_link_gbps) == (216, 640, 2400)
