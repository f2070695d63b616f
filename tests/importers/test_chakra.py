import json

import pytest
from google.protobuf.proto import serialize_length_prefixed

from traces.graph import TraceError
from traces.importers import import_trace
from traces.importers.chakra_schema import ChakraNode, Metadata
from traces.summary import critical_path_ns

VALUE_FIELD = {int: "value_13", str: "value_29", dict: "value_28"}


def node(identifier, kind, after=(), duration_us=0, name="", tensors=(), **facts):
    attributes = [{"name": key, VALUE_FIELD[type(v)]: v} for key, v in facts.items()]
    return ChakraNode(
        name=name,
        inputs={"values": str([[1, *tensor, 4, "cuda:0"] for tensor in tensors])},
        id=identifier,
        type=kind,
        data_dependencies=after,
        duration_us=duration_us,
        attributes=attributes,
    )


def write(path, *nodes):
    with path.open("wb") as file:
        for message in (Metadata(version="0.0.4"), *nodes):
            serialize_length_prefixed(message, file)
    return path


def test_dependencies_give_the_overlap(tmp_path):
    all_reduce = node(1, 7, [5], comm_type=0, comm_size=64)
    nodes = (all_reduce, node(5, 4, [], 10), node(6, 4, [5], 30), node(7, 4, [1, 6], 5))
    graph = import_trace([write(tmp_path / "job.0.et", *nodes)]).first_rank
    position = [n.op for n in graph].index("all_reduce")
    assert critical_path_ns(graph, {position: 20_000}) == [45_000]
    assert critical_path_ns(graph, {position: 100_000}) == [115_000]


@pytest.mark.parametrize(
    ("kernel", "step_us"),
    [
        ({"tensors": [(9, 50, 10)]}, 110),
        ({"tensors": [(9, 100, 10), (7, 0, 100)]}, 100),
        ({"stream": 20}, 110),
    ],
    ids=["its-output", "other-memory", "its-stream"],
)
def test_a_captured_kernel_waits_for_a_collective_that_it_needs(tmp_path, kernel, step_us):
    piece, whole = (8, 0, 50), (9, 0, 100)  # storage, offset, elements
    nodes = (
        node(1, 4, name="c10d::_allgather_base_", tensors=[whole, piece], is_cpu_op=1),
        node(2, 7, [1], tensors=[piece], comm_type=2, comm_size=200, stream=20),
        node(3, 4, [1], 10, **{"stream": 7} | kernel),
    )
    graph = import_trace([write(tmp_path / "job.0.et", *nodes)]).first_rank
    position = [n.op for n in graph].index("all_gather")
    assert critical_path_ns(graph, {position: 100_000}) == [step_us * 1000]


@pytest.mark.parametrize(
    ("name", "steps_us"),
    [("aten::_local_scalar_dense", [240, 9140]), ("aten::mul", [140, 9000])],
    ids=["reads-the-sum", "meets-a-full-queue"],
)
def test_the_hosts_wait_for_the_gpu_is_not_compute(tmp_path, name, steps_us):
    """On the recorded network, the all-reduce took 5 ms."""
    loss = [(9, 0, 1)]
    nodes = (
        node(1, 7, tensors=loss, comm_type=0, comm_size=4, stream=20),
        node(2, 4, [], 5000, name, loss, is_cpu_op=1),
        node(3, 4, [2], 110, "aten::add", is_cpu_op=1),
    )
    graph = import_trace([write(tmp_path / "job.0.et", *nodes)]).first_rank
    position = [n.op for n in graph].index("all_reduce")
    steps_ns = [critical_path_ns(graph, {position: us * 1000})[0] for us in (100, 9000)]
    assert steps_ns == [us * 1000 for us in steps_us]


def test_compute_given_as_work_takes_the_slower_of_arithmetic_and_memory(tmp_path):
    nodes = (
        node(1, 4, num_ops=312 * 10**9, tensor_size=1000),
        node(2, 4, num_ops=1000, tensor_size=2039 * 10**4),
        node(3, 7, comm_type=0, comm_size=8),
    )
    trace = import_trace([write(tmp_path / "job.0.et", *nodes)])
    assert critical_path_ns(trace.first_rank, {}) == [1_000_000 + 10_000]
    assert any("A100" in note for note in trace.notes)


@pytest.mark.parametrize("attribute", ["pg_name", "comm_group"])
def test_named_groups_hold_the_ranks_that_use_them(tmp_path, attribute):
    for rank in range(4):
        group = {attribute: str(rank % 2)}
        write(tmp_path / f"job.{rank}.et", node(0, 7, comm_type=2, comm_size=8, **group))
    assert [group.sets for group in import_trace([tmp_path]).groups] == [((0, 2),), ((1, 3),)]


def test_listed_groups_give_the_world_size(tmp_path):
    table = '[{"pg_name": "0", "ranks": [], "group_size": 4}, {"pg_name": "1", "ranks": [0, 1]}]'
    listing = ChakraNode(id=1, name="## process_group:init ##", inputs={"values": f"['{table}']"})
    all_reduce = node(2, 7, comm_type=0, comm_size=8, pg_name="1")
    trace = import_trace([write(tmp_path / "job.0.et", listing, all_reduce)])
    assert trace.groups[0].sets == ((0, 1), (2, 3))


def test_one_pipeline_stands_for_the_others(tmp_path):
    for rank, message in ((1, {"comm_dst": 5}), (5, {"comm_src": 1})):
        members = {"all": [*range(8)], "tensor": [rank - 1, rank], "data": [rank, rank + 2]}
        table = json.dumps([{"pg_name": name, "ranks": ranks} for name, ranks in members.items()])
        write(
            tmp_path / f"job.{rank}.et",
            ChakraNode(id=9, name="## process_group:init ##", inputs={"values": table}),
            node(8, 5 if rank == 1 else 6, comm_size=8, **message),
            *(
                node(at, 7, comm_type=0, comm_size=8, pg_name=name)
                for at, name in enumerate(members)
            ),
        )
    trace = import_trace([tmp_path])
    peers = [n.peer for nodes in trace.ranks.values() for n in nodes if n.op in ("send", "recv")]
    assert peers == [4, 5, 6, 7, 0, 1, 2, 3]
    groups = [trace.groups[n.group].sets for n in trace.ranks[6] if n.op == "all_reduce"]
    assert groups == [(tuple(range(8)),), ((6, 7),), ((4, 6),)]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node(1, 4, [2]), node(2, 4, [1])], "cycle"),
        ([node(1, 4), node(1, 4)], "two nodes have the id 1"),
        ([node(1, 7, comm_type=0)], "no `comm_size`"),
        ([node(1, 7, comm_type=40, comm_size=1)], "unknown `comm_type`"),
        ([node(1, 5, comm_dst=1, comm_size=1)], "both ends"),
        (
            [
                node(at, 7, comm_type=0, comm_size=1, involved_dim={"values": [at == 1, at == 2]})
                for at in (1, 2)
            ],
            "different network dimensions",
        ),
    ],
)
def test_bad_graphs_are_refused(tmp_path, nodes, message):
    with pytest.raises(TraceError, match=message):
        import_trace([write(tmp_path / "job.0.et", *nodes)])


def test_a_cut_file_is_refused(tmp_path):
    path = write(tmp_path / "job.0.et", node(1, 7, comm_type=0, comm_size=1))
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(TraceError, match="cut short"):
        import_trace([path])


def test_a_ring_that_sends_first_cannot_deadlock(tmp_path):
    for rank in range(3):
        send = node(1, 5, comm_src=rank, comm_dst=(rank + 1) % 3, comm_size=64)
        receive = node(2, 6, [1], comm_src=(rank - 1) % 3, comm_dst=rank, comm_size=64)
        write(tmp_path / f"job.{rank}.et", send, receive)
    nodes = import_trace([tmp_path]).ranks[0]
    assert {(n.peer, n.after) for n in nodes if n.op == "recv"} == {(2, ())}
    assert {n.peer for n in nodes if n.op == "send"} == {1}
