"""Capture on real GPUs. The `cpu` cases run the same script and checks, through the profiler."""

import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from traces.capture.launch import capture_command
from traces.storage import load_trace

SCRIPT = Path(__file__).with_name("jobs") / "devices.py"
STEPS = 6
LAYER_BYTES = 512 * 512 * 4
MESSAGE_BYTES = 4000
SLOW_S = 100  # a message that takes this long dwarfs all compute


class Setup(NamedTuple):
    device: str
    backend: str
    ranks: int
    gpus: int
    jobs: tuple  # of scenes; those with CUDA graphs run apart, so that they fail apart


BASIC = ("ddp", "overlap", "straggler")
SETUPS = {
    "cpu": Setup("cpu", "gloo", 2, 0, ((*BASIC, "exchange", "compiled", "graph"), ("fsdp",))),
    "one-gpu-nccl": Setup("cuda", "nccl", 1, 1, (("ddp", "overlap"), ("graph",))),
    "one-gpu-gloo": Setup("cuda", "gloo", 2, 1, (BASIC,)),
    "two-gpus-nccl": Setup(
        "cuda", "nccl", 2, 2, ((*BASIC, "fsdp", "exchange"), ("compiled",), ("graph",))
    ),
}


def setups_with(scene):
    def case(name, setup):
        found = torch.cuda.device_count()
        reason = f"needs {setup.gpus} CUDA GPU(s), and this machine has {found}"
        marks = pytest.mark.skipif(found < setup.gpus, reason=reason)
        return pytest.param(setup, id=name, marks=marks)

    chosen = [item for item in SETUPS.items() if any(scene in job for job in item[1].jobs)]
    return pytest.mark.parametrize("setup", [case(*item) for item in chosen])


def command(setup, result, scenes):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
    words = [*torchrun, setup.ranks, SCRIPT, setup.device, setup.backend, result, *scenes]
    return list(map(str, words))


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    """The folder and scenes of the job that holds a scene."""

    @cache
    def run(setup, scenes):
        folder = tmp_path_factory.mktemp("devices")
        job = command(setup, folder / "weights.pt", scenes)
        assert capture_command(job, folder / "job.trace", use_profiler=not setup.gpus) == 0
        return folder, scenes

    return lambda setup, scene: run(setup, next(job for job in setup.jobs if scene in job))


@pytest.fixture
def last_step(captured, iteration):
    def find(setup, scene, rank=0):
        folder, scenes = captured(setup, scene)
        trace = load_trace(folder / "job.trace")
        assert trace.iterations == STEPS * len(scenes), trace.notes
        return iteration(trace, rank, STEPS * (scenes.index(scene) + 1) - 1)

    return find


@setups_with("ddp")
def test_the_trace_names_its_clock_and_its_waits_are_recorded_ones(captured, setup):
    trace = load_trace(captured(setup, "ddp")[0] / "job.trace")
    assert (trace.world_size, trace.origin["clock"]) == (setup.ranks, "torch.profiler")
    assert not [note for note in trace.notes if "stopped" in note or "other threads" in note]
    if setup.gpus:
        assert torch.cuda.get_device_name(0) in trace.origin["hardware"]
        assert any("synchronisation records" in note for note in trace.notes), trace.notes


@setups_with("ddp")
def test_the_weights_are_as_without_capture(captured, setup, tmp_path):
    # Not checked: without capture, gloo sometimes aborts at exit, after the weights are saved.
    subprocess.run(command(setup, tmp_path / "weights.pt", ["ddp"]), check=False)
    plain, seen = (torch.load(at / "weights.pt") for at in (tmp_path, captured(setup, "ddp")[0]))
    assert all(map(torch.equal, plain, seen))


@setups_with("ddp")
def test_ddp(last_step, setup):
    step = last_step(setup, "ddp")
    assert step.moved() == 3 * [("all_reduce", LAYER_BYTES)]
    assert set(step.find("all_reduce")) <= step.before(step.end)
    assert step.overlapped_s(step.find("all_reduce")[0]) > 0


@setups_with("fsdp")
def test_fsdp(last_step, setup):
    step = last_step(setup, "fsdp")
    gathers, scatters = [("all_gather", LAYER_BYTES // 2)], [("reduce_scatter", LAYER_BYTES)]
    assert sorted(step.moved()) == 6 * gathers + 3 * scatters
    first, *_ = step.find("all_gather")
    assert first in step.before(step.find("reduce_scatter")[0])
    assert set(step.find("all_gather", "reduce_scatter")) <= step.before(step.end)


def check_overlap(step, setup):
    """20 ms, then an all-reduce beside 40 ms, then 20 ms that need it. Clock rates vary."""
    assert step.moved() == [("all_reduce", MESSAGE_BYTES)]
    beside_the_message_s = step.finish_s(0) + SLOW_S - step.finish_s(SLOW_S)
    assert step.finish_s(0) > 0.06
    assert beside_the_message_s > 0.03
    if setup.ranks > 1:
        assert step.finish_s(SLOW_S) - SLOW_S > 0.03


@setups_with("overlap")
def test_times_and_overlap_follow_the_device(last_step, setup):
    check_overlap(last_step(setup, "overlap"), setup)


@setups_with("straggler")
def test_waiting_for_a_straggler_is_not_compute(last_step, setup):
    slow, waiting = (last_step(setup, "straggler", rank).finish_s(0) for rank in (0, 1))
    assert slow > 0.45
    assert waiting < slow / 2


@setups_with("exchange")
def test_send_and_receive_alone_and_in_a_batch(last_step, setup):
    for rank, first in enumerate(["send", "recv"]):
        step = last_step(setup, "exchange", rank)
        assert step.moved() == [(op, MESSAGE_BYTES) for op in (first, "recv", "send")]
        assert 2 * SLOW_S + 0.015 < step.finish_s(SLOW_S) < 3 * SLOW_S


@setups_with("compiled")
def test_a_compiled_collective(last_step, setup):
    step = last_step(setup, "compiled")
    assert step.moved() == [("all_reduce", 16 * 512 * 4)]
    assert step.find("all_reduce")[0] in step.before(step.end)


@setups_with("graph")
def test_a_whole_step_in_a_cuda_graph(last_step, setup):
    step = last_step(setup, "graph")
    assert step.moved() == [("all_reduce", MESSAGE_BYTES)]
    assert step.finish_s(0) > 0.06
    assert step.finish_s(SLOW_S) > SLOW_S
