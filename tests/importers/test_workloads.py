from collections import Counter, defaultdict, deque
from itertools import product

import pytest

from traces.graph import TraceError
from traces.importers import import_trace
from traces.summary import critical_path_ns, summarise

TEXT = """HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 2 pp: 1 all_gpus: 4
2
first -1 100 ALLGATHER 64 200 NONE 0 300 NONE 0 0
second -1 10 NONE 0 20 NONE 0 30 ALLREDUCE 1000 0
"""
COLUMNS = "comm_type,comm_group,comm_group_size,msg_size,stage,additional,_elapsed_time,count\n"
CSV = f"""[rank0 ~ rank7]
{COLUMNS}CommType.broadcast,CommGroup.dp_group,4,16,init,,None,1
CommType.epoch_end,None,None,0,,,None,1
CommType.computation,None,None,((1 2) (2 3)),forward,,5000,1
CommType.all_gather,CommGroup.tp_group,2,64,forward,,None,3
CommType.epoch_end,None,None,0,,,None,1
"""
PIPELINE = f"""[ pp_stage0: [rank0, rank1] ]
{COLUMNS}CommType.isend,CommGroup.pp_group,1,32,forward,send_next,None,1
[ pp_stage1: [rank2, rank3] ]
{COLUMNS}CommType.irecv,CommGroup.pp_group,1,32,forward,recv_prev,None,1
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "workload").write_bytes(text.encode())
        return import_trace([tmp_path / "workload"])

    return read


def test_text_groups_sizes_and_overlap(read):
    trace = read(TEXT)
    nodes = trace.first_rank
    gather, reduce = (position for position, node in enumerate(nodes) if node.size_bytes)
    assert nodes[gather].size_bytes == 32
    assert trace.groups[nodes[gather].group].sets == ((0, 1), (2, 3))
    assert trace.groups[nodes[reduce].group].sets == ((0, 2), (1, 3))
    assert critical_path_ns(nodes, {gather: 7, reduce: 500}) == [667]
    assert critical_path_ns(nodes, {reduce: 600}) == [760]


def workload(header, *rows):
    return "\n".join([header, str(len(rows)), *rows])


def step_ns(trace, *communication_ns):
    positions = [position for position, node in enumerate(trace.first_rank) if node.size_bytes]
    return critical_path_ns(trace.first_rank, dict(zip(positions, communication_ns, strict=True)))[
        0
    ]


def test_astra_sim_gives_the_input_of_an_all_gather(read):
    assert (
        summarise(read(TEXT.replace("_FWD_IN_BCKWD", "")))["operations"]["all_gather"]["bytes"]
        == 64
    )


def test_checkpoints_repeat_forward_compute_and_collectives(read):
    rows = [f"row -1 {time} ALLREDUCE 8 0 NONE 0 0 NONE 0 0" for time in (1, 10, 100, 1000)]
    header = "HYBRID_TRANSFORMER_FWD_IN_BCKWD checkpoints: 2 0 2 checkpoint_initiates: 2 3 1"
    assert step_ns(read(workload(header, *rows)), *[0] * 6) == 1111 + 100 + 1


@pytest.mark.parametrize(
    ("policy", "model", "data"),
    [
        ("HYBRID_DATA_MODEL", (0, 1), (0, 2, 4)),
        ("HYBRID_MODEL_DATA", (0, 3), (0, 1, 2)),
        ("MODEL", (0, 1, 2, 3, 4, 5), (0,)),
    ],
)
def test_a_policy_gives_the_groups_on_the_first_line_or_on_a_row(read, policy, model, data):
    row = "row -1 1 NONE 0 10 ALLREDUCE 8 100 ALLREDUCE 8 0"
    for header, suffix in ((policy, ""), ("HYBRID_CUSTOMIZED", policy)):
        trace = read(workload(f"{header} all_gpus: 6", f"{row} {suffix}"))
        assert [group.sets[0] for group in trace.groups] == [model, data]
        assert (step_ns(trace, 70, 0), step_ns(trace, 700, 0)) == (111, 711)


def test_data_parallelism_reduces_a_gradient_before_the_next_is_computed(read):
    rows = ("a -1 0 NONE 0 7 NONE 0 1 NONE 0 0", "b -1 0 NONE 0 100 NONE 0 10 ALLREDUCE 8 0")
    assert [step_ns(read(workload("DATA", *rows)), ns) for ns in (50, 500)] == [111, 510]


@pytest.mark.parametrize("header", ["HYBRID_DLRM\t1", "HYBRID_DLRM DLRM_LAST_BOTTOM_LAYER: 1"])
def test_a_dlrm_exchanges_embeddings_beside_its_bottom_layers(read, header):
    mlp = "mlp -1 100 NONE 0 100 NONE 0 0 NONE 0 0"
    trace = read(workload(header, "table -1 0 ALLTOALL 8 0 ALLTOALL 8 0 NONE 0 0", mlp, mlp))
    assert (step_ns(trace, 90, 90), step_ns(trace, 150, 130)) == (400, 480)


def pipeline_step_ns(trace):
    """Run the ranks against each other with instant messages."""
    ends = {rank: [] for rank in trace.ranks}
    sent = defaultdict(deque)
    moved = True
    while moved:
        moved = False
        for rank, nodes in trace.ranks.items():
            for node in nodes[len(ends[rank]) :]:
                end_ns = max((ends[rank][at] for at in node.after), default=0) + node.duration_ns
                if node.op == "send":
                    sent[rank, node.peer, node.tag].append(end_ns)
                elif node.op == "recv":
                    if not sent[node.peer, rank, node.tag]:
                        break
                    end_ns = sent[node.peer, rank, node.tag].popleft()
                ends[rank].append(end_ns)
                moved = True
    assert all(len(ends[rank]) == len(nodes) for rank, nodes in trace.ranks.items()), "deadlock"
    assert not any(sent.values())
    return max(times[-1] for times in ends.values())


def test_a_huge_pipeline_keeps_its_messages(read):
    header = "HYBRID_TRANSFORMER pp: 4 vpp: 1 ga: 600 pp_comm 64 all_gpus: 16384"
    trace = read(workload(header, *["embedding_layer -1 9 NONE 0 9 NONE 0 9 ALLREDUCE 8 0"] * 600))
    sent = Counter(
        (node.peer, node.size_bytes) for node in trace.nodes_of(4099) if node.op == "send"
    )
    assert sent == {(3, 64): 600, (8195, 64): 600}


@pytest.mark.parametrize(("stages", "chunks", "batches"), [*product((2, 4), (1, 3), (1, 3, 8))])
def test_a_pipeline_has_its_messages_and_its_bubble(read, stages, chunks, batches):
    header = f"HYBRID_TRANSFORMER pp: {stages} vpp: {chunks} ga: {batches} pp_comm 64.0"
    batch = ["embedding_layer -1 0 NONE 0 0 NONE 0 0 NONE 0 0"]
    batch += ["mlp -1 10 NONE 0 10 NONE 0 10 NONE 0 0"] * chunks
    trace = read(workload(header, "sum -1 0 NONE 0 0 NONE 0 5 ALLREDUCE 8 0", *batch * batches))
    sends = [node for node in trace.ranks[1] if node.op == "send"]
    assert len(sends) == batches * (2 * chunks - 1)
    assert {(node.size_bytes, node.peer) for node in sends if node.tag == 0} == {(64, 3)}
    ideal_ns = 30 * (chunks * batches + stages - 1) + 5
    if chunks == 1 or batches % stages == 0:
        assert pipeline_step_ns(trace) == ideal_ns
    else:
        assert pipeline_step_ns(trace) >= ideal_ns


def test_csv_start_up_repeats_and_compute(read):
    trace = read(CSV)
    summary = summarise(trace)
    assert (summary["ranks"], summary["iterations"], summary["startup_iterations"]) == (8, 2, 1)
    assert summary["operations"]["all_gather"] == {"count": 3, "bytes": 96}
    assert summary["compute_s_per_iteration"] == 5e-6
    assert trace.groups[0].sets == ((0, 2, 4, 6), (1, 3, 5, 7))


def test_inference_spreads_experts_over_tensor_groups_and_sends_no_gradients(read):
    header = "HYBRID_TRANSFORMER model_parallel_NPU_group: 2 ep: 4 pp: 2 all_gpus: 8 mode: 1"
    trace = read(workload(f"{header} pp_comm: 9", "moe -1 1 ALLTOALL_EP 8 0 NONE 0 0 NONE 0 0"))
    assert trace.groups[0].sets == ((0, 1, 2, 3), (4, 5, 6, 7))
    assert [node.op for node in trace.first_rank if node.size_bytes] == ["all_to_all", "send"]


def test_csv_expert_groups_of_no_stated_size_still_send(read):
    trace = read(
        CSV.replace("broadcast,CommGroup.dp_group,4", "all_to_all,CommGroup.ep_group,None")
    )
    assert trace.groups[0].sets == ((0, 2, 4, 6), (1, 3, 5, 7))
    assert "No expert group size" in trace.notes[0]


def test_pipeline_stages_talk_to_their_neighbours(read):
    first_nodes = [nodes[0] for nodes in read(PIPELINE).ranks.values()]
    assert [(node.op, node.peer) for node in first_nodes] == [
        ("send", 2),
        ("send", 3),
        ("recv", 0),
        ("recv", 1),
    ]


def test_an_activation_does_not_wait_for_the_gradient_batched_with_it(read):
    row = "CommType.i{0},CommGroup.pp_group,1,32,step,{0}_{1},None,1\n".format
    text = PIPELINE.replace("CommType.isend", row("recv", "next") + "CommType.isend")
    nodes = read(text + row("send", "prev")).ranks[0]
    assert [node.after for node in nodes if node.op == "send"] == [()]


@pytest.mark.parametrize("text", [TEXT, CSV], ids=["text", "csv"])
def test_files_as_people_save_them(read, text):
    saved = "\ufeff\n" + text.replace("\n", " \r\n\r\n").replace(",", ";").replace(" -1 ", "\t-1\t")
    assert read(saved) == read(text)


def test_csv_case_and_column_order_do_not_matter(read):
    flipped = "\n".join(",".join(line.split(",")[::-1]) for line in CSV.upper().splitlines())
    assert read(flipped) == read(CSV)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("\n2\n", "\n3\n"), "line 2: it declares 3 rows but 2 follow"),
        (TEXT.replace("ALLREDUCE", "ALLRDUCE"), "line 4: unknown collective"),
        (TEXT.replace("1000 0", "1000"), "line 4: it has 11 fields"),
        (TEXT.replace("64", "-64"), "line 3: a size is '-64'"),
        (TEXT.replace("64", "nan"), "line 3: a size is 'nan'"),
        (TEXT.replace("gpus: 4", "gpus: 5"), "line 1: all_gpus must be a multiple"),
        (TEXT.replace("gpus: 4", "gpus: 4000000000"), "line 1: the job has"),
        (
            TEXT.replace("all_gpus", "all_gpu"),
            "line 1: unknown key 'all_gpu'; did you mean all_gpus",
        ),
        (TEXT.replace("gpus: 4", "gpus: four"), "line 1: all_gpus needs a number"),
        (TEXT.replace("pp: 1", "checkpoint_initiates: 1 1"), "line 1: .* no row past a checkpoint"),
        (TEXT.replace("pp: 1", "pp: 2 ga: 3"), "line 1: its rows do not repeat 3 times"),
        (TEXT.replace("pp: 1", "pp: 2 vpp: 1e9"), "line 1: too many pipeline messages"),
        (
            TEXT.replace("pp: 1", "pp: 2 ep: 4").replace("ALLGATHER", "ALLGATHER_EP"),
            "line 3: EP groups do not fit a pipeline stage",
        ),
        (
            CSV.replace("tp_group", "pp_group") + PIPELINE.splitlines()[2],
            "it holds 1 of its 2 pipeline stages",
        ),
        (CSV.replace("None,3", "None,1e12"), "line 6: more than"),
        (CSV.replace("tp_group", "xx_group"), "line 6: unknown comm_group"),
        (PIPELINE.replace("recv_prev,None,1", "recv_prev,None,2"), "differ in number"),
    ],
    ids=range(17),
)
def test_mistakes_name_their_line(read, text, message):
    with pytest.raises(TraceError, match=message):
        read(text)
