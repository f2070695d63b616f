import gzip
import json

import pytest

from traces.graph import POINT_TO_POINT, TraceError
from traces.importers import import_trace
from traces.summary import critical_path_ns, summarise


def write_profile(path, rank=0, world_size=2, info=True, **record):
    args = {"Collective name": "allreduce", "In msg nelems": 8, "dtype": "BFloat16"} | record
    spans = [
        ("user_annotation", "ProfilerStep#1", 0, 100.5, {}),
        ("cpu_op", "record_param_comms", 10, 10, {"Group size": world_size} | args),
        ("cuda_runtime", "cudaLaunchKernel", 12, 2, {"correlation": 1}),
        ("kernel", "ncclDevKernel_Generic", 20, 30, {"correlation": 1, "stream": 9}),
    ]
    keys = ("cat", "name", "ts", "dur", "args")
    profile = {"traceEvents": [dict(zip(keys, s, strict=True), ph="X", tid=1) for s in spans]}
    if info:
        profile["distributedInfo"] = {"rank": rank, "world_size": world_size}
    path.write_text(json.dumps(profile, indent=1))
    return path


@pytest.mark.parametrize(
    "save",
    [
        gzip.compress,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"_Generic", b"\x01\xff"),
    ],
    ids=["gzip", "bom-crlf", "raw-bytes-in-a-name"],
)
def test_other_ways_to_save_it_change_nothing(tmp_path, save):
    path = write_profile(tmp_path / "profile")
    expected = import_trace([path])
    assert summarise(expected)["collective_bytes"] == 16
    path.write_bytes(save(path.read_bytes()))
    assert import_trace([path]) == expected


@pytest.mark.parametrize("save", [bytes, gzip.compress])
def test_a_cut_file_is_refused(tmp_path, save):
    path = write_profile(tmp_path / "cut.json")
    path.write_bytes(save(path.read_bytes())[:-40])
    with pytest.raises(TraceError, match=r"cut\.json: cut short"):
        import_trace([path])


def test_one_rank_stands_for_every_copy_of_its_group(tmp_path):
    group = {"Group size": 2, "Process Group Ranks": "[1, 3]"}
    trace = import_trace([write_profile(tmp_path / "a.json", 3, 8, **group)])
    assert trace.groups[0].sets == ((0, 2), (1, 3), (4, 6), (5, 7))
    assert "every rank replays rank 3" in trace.notes[-1]


def test_missing_rank_and_world_size_are_noted(tmp_path):
    trace = import_trace([write_profile(tmp_path / "rank-2.json", world_size=4, info=False)])
    assert (trace.world_size, list(trace.ranks)) == (4, [2])
    assert sum("init_process_group" in note for note in trace.notes) == 2


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"rank": 0}, "both rank 0"),
        ({"rank": 1, "world_size": 4}, "different sizes"),
        ({"rank": 1, "In msg nelems": 9}, "different collectives"),
        ({"rank": 2}, "outside its job"),
    ],
)
def test_mismatched_ranks_are_refused(tmp_path, second, message):
    write_profile(tmp_path / "a.json")
    write_profile(tmp_path / "b.json", **second)
    with pytest.raises(TraceError, match=message):
        import_trace([tmp_path])


def test_a_send_needs_both_ends(tmp_path):
    with pytest.raises(TraceError, match="both ends"):
        import_trace([write_profile(tmp_path / "a.json", **{"Collective name": "send"})])


def test_a_fresh_gloo_profile(tmp_path, run_gloo_job):
    run_gloo_job(2, "profiled_training")
    trace = import_trace([tmp_path])
    operations = summarise(trace)["operations"]
    assert {op: totals["bytes"] for op, totals in operations.items()} == {
        "all_reduce": 3 * 4 * 256 * 256 * 4,
        "broadcast": 3 * 40,
        "reduce_scatter": 3 * 400,
        "send": 3 * 400,
    }
    assert {node.root for node in trace.ranks[0] if node.op == "broadcast"} == {1}
    assert {(n.peer, n.tag) for n in trace.ranks[1] if n.op == "recv"} == {(0, 7)}
    # Rank 1 sleeps for 0.1 s a step. That is its compute, and rank 0's wait.
    waiter_ns, straggler_ns = (min(critical_path_ns(trace.ranks[rank], {})) for rank in (0, 1))
    assert straggler_ns > 1e8
    assert waiter_ns < straggler_ns - 5e7


def moved(trace, rank):
    """Each operation's bytes, and its peer or its group."""
    return [
        (node.op, node.size_bytes, node.peer)
        if node.op in POINT_TO_POINT
        else (node.op, node.size_bytes, *trace.groups[node.group].sets)
        for node in trace.ranks[rank]
        if node.size_bytes
    ]


def test_gloo_calls_in_sub_groups(tmp_path, run_gloo_job):
    run_gloo_job(4, "sub_groups")
    trace = import_trace([tmp_path / "messages"])
    assert [moved(trace, rank) for rank in range(4)] == [
        [("send", 20_000, 2), ("send", 280, 1), ("send", 36, 2)],
        [("send", 20_000, 3), ("recv", 280, 0), ("send", 36, 3)],
        [("recv", 20_000, 0), ("send", 280, 3), ("recv", 36, 0)],
        [("recv", 20_000, 1), ("recv", 280, 2), ("recv", 36, 1)],
    ]
    trace = import_trace([tmp_path / "collectives"])
    assert moved(trace, 1) == [("all_reduce", 400, (0, 1)), ("send", 20_000, 3)]
    assert moved(trace, 2) == [("all_reduce", 404, (2, 3)), ("recv", 20_000, 0)]
    trace = import_trace([tmp_path / "all_ranks"])
    assert moved(trace, 3) == [("all_gather", 400, (0, 1, 2, 3))]
    for unclear in ("alike", "messages/0.json", "lockstep", "lockstep/0.json"):
        with pytest.raises(TraceError, match=r"fits both the groups .* sub-group"):
            import_trace([tmp_path / unclear])


def test_an_iteration_is_one_update_however_many_optimizer_steps_it_takes(tmp_path, run_gloo_job):
    run_gloo_job(2, "unmarked_steps")
    for loop in ("in_parts", "scaled", "skipped_by_hand", "accumulated"):
        nodes = import_trace([tmp_path / loop]).ranks[0]
        ops = [node.op for node in nodes if node.op != "compute"]
        assert ops == 6 * ["all_reduce", "iteration_end"], loop
