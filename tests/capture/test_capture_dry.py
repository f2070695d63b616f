"""A dry run, and a real run timed by the GPU model, against a real run of the same script."""

import sys

import pytest

from traces.capture.launch import capture_command, capture_dry
from traces.graph import COLLECTIVES, POINT_TO_POINT
from traces.storage import load_trace

LAYOUTS = ["ddp", "amp", "compiled", "fsdp1", "fsdp2", "tensor_and_pipeline", "every_expert"]
ON_STREAMS = {"fsdp1", "fsdp2"}  # on a CPU they have none, and so overlap nothing
RANKS, STEPS = 4, 3
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(scope="module")
def run_really(tmp_path_factory, job_command):
    def run(ranks, layouts, **options):
        out = tmp_path_factory.mktemp("real") / "job.trace"
        command = [
            *TORCHRUN,
            f"--nproc-per-node={ranks}",
            *job_command("cuda_script", *layouts)[1:],
        ]
        assert capture_command(command, out, env={"CUDA_VISIBLE_DEVICES": ""}, **options) == 0
        return load_trace(out)

    return run


@pytest.fixture(scope="module")
def run_dry(tmp_path_factory, job_command):
    def run(ranks, layouts, **options):
        out = tmp_path_factory.mktemp("dry") / "job.trace"
        options = {"gpu": "a100", "iterations": STEPS * len(layouts)} | options
        return capture_dry(job_command("cuda_script", *layouts), out, ranks=ranks, **options)

    return run


@pytest.fixture(scope="module")
def gloo(run_really):
    return run_really(RANKS, LAYOUTS)


@pytest.fixture(scope="module")
def dry(run_dry):
    return run_dry(RANKS, [*LAYOUTS, "two_experts"])


def steps_of(layout):
    first = STEPS * LAYOUTS.index(layout)
    return range(first, first + STEPS)


def calls(trace, rank, step):
    def members(node):
        sets = trace.groups[node.group].sets if node.op in COLLECTIVES else [()]
        return next((each for each in sets if rank in each), ())

    return [
        (node.op, node.size_bytes, node.peer, node.split_bytes, members(node))
        for node in step.messages()
    ]


def waits(step):
    """For each operation, and for the iteration's end: the operations that come before it."""
    operations = step.find(*COLLECTIVES, *POINT_TO_POINT)
    return [
        {number for number, earlier in enumerate(operations) if earlier in before}
        for before in map(step.before, [*operations, step.end])
    ]


@each_layout
def test_operations_bytes_and_peers_are_those_of_a_real_run(layout, dry, gloo, iteration):
    for rank in range(RANKS):
        for number in steps_of(layout):
            expected = calls(gloo, rank, iteration(gloo, rank, number))
            assert expected
            assert calls(dry, rank, iteration(dry, rank, number)) == expected


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout not in ON_STREAMS])
def test_dependencies_are_those_of_a_real_run(layout, dry, gloo, iteration):
    for rank in range(RANKS):
        for number in steps_of(layout):
            assert waits(iteration(dry, rank, number)) == waits(iteration(gloo, rank, number))


@pytest.mark.parametrize("layout", sorted(ON_STREAMS))
def test_streams_only_remove_waits_and_the_step_still_needs_all(layout, dry, gloo, iteration):
    step, real = (iteration(trace, 0, steps_of(layout)[-1]) for trace in (dry, gloo))
    assert all(own <= theirs for own, theirs in zip(waits(step), waits(real), strict=True))
    assert waits(step)[-1] == set(range(len(step.messages())))
    assert all(step.overlapped_s(at) > 0 for at in step.find("reduce_scatter")[:-1])


def test_buckets_overlap_the_backward_pass(dry, iteration):
    step = iteration(dry, 0, steps_of("ddp")[-1])
    overlaps = [step.overlapped_s(at) for at in step.find("all_reduce")]
    assert len(overlaps) > 2
    assert overlaps == sorted(overlaps, reverse=True)
    assert overlaps[0] > step.compute_s() / 4


def test_compiling_shortens_the_compute(dry, iteration):
    eager, compiled = (iteration(dry, 0, steps_of(name)[-1]) for name in ("ddp", "compiled"))
    assert compiled.finish_s(0) < 0.9 * eager.finish_s(0)


def test_a_dry_trace_says_what_it_is_and_holds_no_losses(dry, gloo):
    assert "loss" in gloo.metrics
    assert not dry.metrics
    assert dry.is_modelled
    assert not gloo.is_modelled
    assert "Compute is modelled, not measured: NVIDIA A100" in dry.notes[0]


def test_a_real_run_on_a_modelled_gpu_keeps_its_losses(run_really, gloo, dry, iteration):
    modelled = run_really(RANKS, ["ddp"], gpu="a100")
    assert modelled.is_modelled
    assert modelled.metrics["loss"] == pytest.approx(gloo.metrics["loss"][:STEPS], rel=1e-5)
    step, dry_step = (iteration(trace, 0, STEPS - 1) for trace in (modelled, dry))
    assert waits(step) == waits(dry_step)
    assert step.finish_s(0) == pytest.approx(dry_step.finish_s(0), rel=0.02)


def test_a_few_ranks_stand_for_a_large_pipeline(run_dry):
    trace = run_dry(64, ["tensor_and_pipeline"])
    assert "Ranks that ran: 0, 32." in " ".join(trace.notes)
    stages = range(32), range(32, 64)
    for rank in range(64):
        nodes = trace.nodes_of(rank)
        assert {node.peer for node in nodes if node.op in POINT_TO_POINT} == {(rank + 32) % 64}
        reduced_in = {trace.groups[node.group] for node in nodes if node.op == "all_reduce"}
        assert [group.sets for group in reduced_in] == [(tuple(stages[rank // 32]),)]


@pytest.mark.parametrize(
    ("skew", "shares"), [(0, [1 / 4] * 4), (1, [12 / 25, 6 / 25, 4 / 25, 3 / 25])]
)
def test_experts_get_their_shares_of_the_tokens(run_dry, dry, iteration, skew, shares):
    trace = run_dry(RANKS, ["two_experts"], expert_skew=skew) if skew else dry
    _, dispatch, combine, *_ = iteration(trace, 1, trace.iterations - 1).of("all_to_all")
    assert dispatch.size_bytes == 8 * 32 * 2 * 128 * 4
    sent = dispatch.split_bytes or [dispatch.size_bytes / 4] * 4
    assert [part / dispatch.size_bytes for part in sent] == pytest.approx(shares, abs=0.005)
    assert combine.size_bytes == 4 * sent[1]
