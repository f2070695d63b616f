"""Captured traces against each method's wire formula, and how a job starts and ends."""

import os
import signal
import subprocess
import sys
import time
from math import ceil

import psutil
import pytest

from traces.bundled import bundled_traces
from traces.graph import Decision, TraceError
from traces.storage import load_trace
from traces.training import harness
from traces.training.catalog import METHODS, make_recipe
from traces.training.harness import TrainingRun, recipe_of, retrain, train, train_many

N, ROUNDS, VALUE = 3, 6, 4
LOGISTIC, TRANSFORMER = 650, 106_314  # parameters, on digits
SMALL = {"model": "logistic"}
LATE_LAST = [Decision(i, N, (0, 1)) for i in range(ROUNDS)]
LATE_FIRST = [Decision(i, N, (1, 2)) for i in range(ROUNDS)]
PASSES = [Decision(i, rank, passes=i + rank) for i in range(ROUNDS) for rank in range(N)]
VARIANTS = {
    "overwrite": ("loscar", {**SMALL, "merge": "overwrite"}, None),
    "blocking": ("loscar", {**SMALL, "merge": "blocking"}, None),
    "adaptive": ("loscar", {**SMALL, "overlap": "adaptive", "max_overlap_steps": 9}, None),
    "adaptive, scheduled": ("loscar", {**SMALL, "overlap": "adaptive"}, PASSES),
    "late last": ("gradient-coding", SMALL, LATE_LAST),
    "late last again": ("gradient-coding", SMALL, LATE_LAST),
    "late first": ("gradient-coding", SMALL, LATE_FIRST),
    "deadline": ("gradient-coding", {**SMALL, "deadline_ms": 2, "slow_probability": 1}, None),
    "apts": ("napts", {"variant": "apts", "radius": 0.5}, None),
    "apts-a": ("napts", {"variant": "apts-a"}, None),
    "tr": ("napts", {"variant": "tr"}, None),
    "q-nastya": ("nastya", {"fraction": 0.1, "cohort": 2}, None),
    "marina": ("byz-vr-marina-pp", {"fraction": 0.1, "cohort": 2, "probability": 0.5}, None),
    "right": ("rac-lora", {**SMALL, "frozen": "right"}, None),
    "cnn": ("ddp", {"model": "cnn", "batch_size": 4, "evaluation_size": 8}, None),
    "diverging": ("ddp", {"model": "mlp", "step_size": 1e30}, None),
}


@pytest.fixture(scope="module")
def captured():
    cases = {method: (method, {}, None) for method in METHODS} | VARIANTS
    runs = [
        TrainingRun(
            recipe=make_recipe(method, workers=N, iterations=ROUNDS, options=options), schedule=plan
        )
        for method, options, plan in cases.values()
    ]
    return dict(zip(cases, train_many(runs), strict=True))


def nodes(trace, op, rank=None):
    ranks = trace.ranks if rank is None else [rank]
    return [node for each in ranks for node in trace.ranks[each] if node.op == op]


def sizes(trace, op, rank=None):
    return [node.size_bytes for node in nodes(trace, op, rank)]


def operations(trace):
    return {node.op for rank in trace.ranks.values() for node in rank} - {
        "compute",
        "iteration_end",
    }


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_with_its_defaults(captured, method):
    trace, server = captured[method], METHODS[method].server
    assert (trace.iterations, trace.startup_iterations, trace.world_size) == (ROUNDS, 0, N + server)
    assert trace.metrics["loss"][-1] < trace.metrics["loss"][0]
    assert all(0 <= accuracy <= 1 for accuracy in trace.metrics["accuracy"])
    assert trace.pace_rank == (N if server else None)
    assert bool(trace.fixed_size_reason) == (server or method == "napts")
    assert recipe_of(trace) == make_recipe(method, workers=N, iterations=ROUNDS)


def test_ddp_sends_its_gradients_in_several_buckets(captured):
    buckets = sizes(captured["ddp"], "all_reduce", 0)
    assert sum(buckets) == ROUNDS * VALUE * TRANSFORMER
    assert len(buckets) >= 3 * ROUNDS
    assert operations(captured["ddp"]) == {"all_reduce"}
    assert sum(sizes(captured["cnn"], "all_reduce", 0)) == ROUNDS * VALUE * 1_199_882


@pytest.mark.parametrize(
    ("case", "values"),
    [
        ("loscar", ceil(0.1 * TRANSFORMER)),
        ("overwrite", 65),
        ("blocking", 65),
        ("proxskip", LOGISTIC),
        ("vr-proxskip", LOGISTIC),
        ("rac-lora", 2 * (8 + 64 + 2 * (64 + 64 + 64 + 256) + 512)),
        ("right", 2 * 10),
    ],
)
def test_one_all_reduce_a_round(captured, case, values):
    assert sizes(captured[case], "all_reduce") == [VALUE * values] * ROUNDS * N
    assert operations(captured[case]) == {"all_reduce"}


@pytest.mark.parametrize(
    ("case", "talking", "down", "up"),
    [
        ("gradient-coding", N, TRANSFORMER, TRANSFORMER // 2),
        ("deadline", N, LOGISTIC, LOGISTIC // 2),
        ("5gcs", 2, LOGISTIC, LOGISTIC),
        ("nastya", N, LOGISTIC, LOGISTIC),
        ("q-nastya", 2, LOGISTIC, 65),
        ("q-rr", N, LOGISTIC, 130),
        ("diana-rr", N, LOGISTIC, 130),
    ],
)
def test_bytes_to_and_from_a_server(captured, case, talking, down, up):
    trace = captured[case]
    assert sizes(trace, "send", N) == [VALUE * down] * talking * ROUNDS
    assert sizes(trace, "recv", N) == [VALUE * up] * talking * ROUNDS
    assert sorted(sizes(trace, "send")) == sorted(sizes(trace, "recv"))
    assert operations(trace) <= {"send", "recv", "wait"}


def test_marina_bursts_follow_its_coin(captured):
    trace = captured["marina"]
    heads = trace.metrics["full_gradients"]
    assert set(heads) == {0, 1}
    assert sizes(trace, "send", N) == [VALUE * LOGISTIC] * N * ROUNDS
    bursts = [[VALUE * LOGISTIC] * N if full else [VALUE * 65] * 2 for full in heads]
    assert sizes(trace, "recv", N) == [size for burst in bursts for size in burst]


@pytest.mark.parametrize(
    ("case", "backward"), [("napts", 2), ("apts", 2), ("apts-a", 2), ("tr", 1)]
)
def test_pipeline_bytes_follow_the_tests_made(captured, case, backward):
    trace = captured[case]
    one_pass = VALUE * 250 * 32 * (N - 1)
    tests = int(sum(trace.metrics["tests"]))
    assert sum(sizes(trace, "send")) == (2 * backward * ROUNDS + tests) * one_pass
    assert sizes(trace, "all_reduce", 0) == [16] * (backward * ROUNDS + tests)
    if case == "apts":
        assert tests > 2 * ROUNDS, "no step was retried"
    elif case != "napts":
        assert tests == ROUNDS


def test_loscar_computes_while_its_average_is_in_flight(captured):
    def overlapped_share(trace):
        ranked = trace.first_rank
        launches = {node.after for node in ranked if node.op == "all_reduce"}
        beside = sum(node.duration_ns for node in ranked if node.after in launches)
        return beside / sum(node.duration_ns for node in ranked)

    assert overlapped_share(captured["loscar"]) > 0.3
    assert overlapped_share(captured["blocking"]) < 0.2


def test_waits_that_the_network_decides_are_recorded_as_rules(captured):
    first_k = nodes(captured["late last"], "wait", N)
    assert [(len(node.watch), node.need) for node in first_k] == [(N, N - 1)] * ROUNDS
    deadlines = nodes(captured["deadline"], "wait", N)
    assert [node.deadline_ns for node in deadlines] == [2_000_000] * ROUNDS
    assert {node.max_passes for node in nodes(captured["adaptive"], "repeat")} == {9}


def test_the_server_never_waits_for_its_sends_to_stragglers(captured):
    server = captured["gradient-coding"].ranks[N]
    awaited = {server[earlier].op for node in server for earlier in node.after}
    assert awaited.isdisjoint({"send", "recv"})


def test_a_schedule_fixes_the_run(captured):
    loss = {case: trace.metrics["loss"] for case, trace in captured.items()}
    assert loss["late last"] == loss["late last again"] != loss["late first"]
    mean_passes = captured["adaptive, scheduled"].metrics["overlap_steps"]
    assert mean_passes == pytest.approx([i + 1 for i in range(ROUNDS)])


def test_divergence_is_noted(captured):
    assert captured["diverging"].metrics["loss"][-1] is None
    assert any("diverged" in note for note in captured["diverging"].notes)


def test_retraining_repeats_a_run_and_saves_it(captured, tmp_path):
    out = tmp_path / "new folder" / "again.trace"
    again = retrain(captured["late first"], iterations=4, schedule=LATE_LAST, out=out)
    assert again.metrics["loss"] == captured["late last"].metrics["loss"][:4]
    assert load_trace(out) == again


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"method": "sgd"}, "choose from ddp, loscar"),
        ({"workers": 0}, "workers"),
        ({"iterations": 0}, "iterations"),
        ({"seed": -1}, "seed"),
        ({"options": {"lr": 1}}, "no option 'lr'.*step_size"),
        ({"options": {"step_size": "nan"}}, "step_size"),
        ({"options": {"data": "a9a"}}, "'a9a' is not a LIBSVM file"),
        ({"method": "loscar", "options": {"delay": 4}}, "multiple of 6"),
        ({"method": "nastya", "options": {"cohort": 7}}, "cohort of 7"),
        ({"method": "gradient-coding", "options": {"assignment": "bibd"}}, r"\[3, 4, 7, 11"),
        ({"method": "gradient-coding", "schedule": []}, "lacks iteration 0 of rank 6"),
        ({"schedule": [Decision(0, 6)]}, "captured size"),
    ],
)
def test_bad_requests_are_refused_before_any_process_starts(
    request_, message, tmp_path, monkeypatch
):
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(TraceError, match=message):
        train(**{"method": "ddp", "workers": 6, "out": tmp_path / "x.trace", **request_})


def test_a_folder_is_refused_as_the_output(tmp_path):
    with pytest.raises(TraceError, match=tmp_path.name):
        train("ddp", workers=2, out=tmp_path)


def test_missing_torch_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "find_spec", lambda name: None)
    with pytest.raises(TraceError, match=r"cc-testbed\[torch\]"):
        train("ddp", workers=2, out=tmp_path / "x.trace")


@pytest.mark.parametrize("method", METHODS)
def test_defaults_are_described_and_fit_any_worker_count(method):
    assert all(field.description for field in METHODS[method].options.model_fields.values())
    for workers in range(2, 20):
        assert make_recipe(method, workers=workers).world_size >= workers


@pytest.mark.parametrize("typed", ["1,3", "[1, 3]", [1, 3]])
def test_a_list_option_can_be_typed_as_text(typed):
    recipe = make_recipe("loscar", workers=2, options={"step_times": typed})
    assert recipe.command().endswith("--set 'step_times=[1, 3]'")


def test_listing_and_launching_import_no_torch():
    code = "import sys, traces.bundled, traces.training.harness; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        ("worker", signal.SIGKILL, "TraceError: rank 1 died (Killed"),
        ("harness", signal.SIGINT, "KeyboardInterrupt"),
        ("harness", signal.SIGKILL, ""),
    ],
)
def test_a_stopped_job_leaves_no_process(victim, number, message, tmp_path):
    out = tmp_path / "x.trace"
    code = (
        "import signal, sys; from traces.training.harness import train;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "train('nastya', workers=2, iterations=10**6, out=sys.argv[1])"
    )
    job = psutil.Popen(
        [sys.executable, "-c", code, out],
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "TMPDIR": str(tmp_path)},
    )
    try:
        wait_until(lambda: len(list(tmp_path.rglob("rank-*"))) == 3)
        started = sorted(job.children(recursive=True), key=lambda process: process.pid)
        (started[-2] if victim == "worker" else job).send_signal(number)
        assert message in job.communicate(timeout=60)[1]
    finally:
        if job.poll() is None:
            job.kill()
    wait_until(lambda: all(map(has_ended, started)))
    assert len(started) == 4 and not out.exists()


@pytest.mark.parametrize(
    ("name", "ranks"), [("ddp", 4), ("loscar", 4), ("gradient-coding", 8), ("napts", 4)]
)
def test_bundled_traces_can_be_trained_again(name, ranks):
    path = bundled_traces()[name]
    trace = load_trace(path)
    recipe = recipe_of(trace)
    assert (recipe.method, recipe.world_size, trace.world_size) == (name, ranks, ranks)
    assert recipe.parsed_options().model == "transformer"
    assert trace.metrics["loss"][-1] < trace.metrics["loss"][0] / 2
    assert path.stat().st_size < 60_000
