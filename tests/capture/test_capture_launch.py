import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from traces.capture.launch import capture_command
from traces.capture.merge import is_rank_folder, merge_ranks
from traces.capture.shareable import shareable_command
from traces.capture.timing.retiming import UNSEEN_NOTE
from traces.graph import TraceError
from traces.storage import load_trace


def reduced_floats(trace):
    return [node.size_bytes // 4 for node in trace.first_rank if node.op == "all_reduce"]


def test_a_killed_job_keeps_its_iterations_and_its_exit_code(job_command, tmp_path):
    assert capture_command(job_command("lifecycle", "killed"), tmp_path / "t") == 1
    assert reduced_floats(load_trace(tmp_path / "t")) == [1, 2, 3]


def test_a_failure_inside_capture_spares_the_job(capture_job):
    assert reduced_floats(capture_job("lifecycle", "broken_capture")) == [1, 2]


def test_record_keeps_its_window(job_command, tmp_path):
    subprocess.run(job_command("lifecycle", "recorded", tmp_path / "t"), check=True)
    trace = load_trace(tmp_path / "t")
    assert (reduced_floats(trace), trace.startup_iterations) == ([3, 4, 5], 0)
    assert [path.name for path in tmp_path.iterdir()] == ["t"]


@pytest.mark.parametrize("use_profiler", [False, True])
def test_a_job_keeps_its_own_modules_and_sitecustomize(job_command, tmp_path, use_profiler):
    (tmp_path / "sitecustomize.py").write_text("SITE = 'theirs'")
    options = {"env": {"PYTHONPATH": str(tmp_path)}, "use_profiler": use_profiler}
    assert capture_command(job_command("bystander"), tmp_path / "t", **options) == 7
    trace = load_trace(tmp_path / "t")
    assert (trace.world_size, list(trace.ranks), reduced_floats(trace)) == (288, [0], [4, 4, 4])
    assert (trace.iterations, trace.origin["clock"] == "torch.profiler") == (3, use_profiler)
    assert UNSEEN_NOTE not in trace.notes


@pytest.fixture(scope="module")
def two_nodes(job_command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")

    def node(rank):
        command = job_command("lifecycle", "node", folder / "store", rank)
        return capture_command(command, folder / "t")

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(node, range(2))) == [0, 0]
    return folder


@pytest.fixture
def ranks(two_nodes, tmp_path):
    """The two rank files, as if copied from their nodes."""
    for rank in range(2):
        (tmp_path / f"node-{rank}").mkdir()
        shutil.copy(next(two_nodes.rglob(f"rank-{rank}.jsonl")), tmp_path / f"node-{rank}")
    return sorted(tmp_path.rglob("*.jsonl"))


def test_the_last_node_writes_what_the_copied_folders_give(two_nodes, ranks, tmp_path):
    trace = load_trace(two_nodes / "t")
    assert reduced_floats(trace) == [1, 2, 3]
    assert is_rank_folder(tmp_path)
    assert merge_ranks(tmp_path) == trace


def test_a_file_cut_short_loses_only_its_last_iteration(ranks, tmp_path):
    ranks[1].write_bytes(ranks[1].read_bytes()[:-20])
    assert reduced_floats(merge_ranks(tmp_path)) == [1, 2]


def test_unusable_folders_name_their_fault(ranks, tmp_path):
    whole = ranks[1].read_text()
    for text, message in [
        (whole + "{oops\n", "rank-1.jsonl: line .* is damaged"),
        (whole.replace('"run":"run-', '"run":"other-'), "several runs"),
        (whole.partition("\n")[0] + "\n", "rank 1 completed no iteration"),
        ("", "1 of 2 ranks are missing"),
    ]:
        ranks[1].write_text(text)
        with pytest.raises(TraceError, match=message):
            merge_ranks(tmp_path)
    assert not is_rank_folder(ranks[1].parent)


def test_a_job_that_records_nothing(tmp_path, capfd):
    out = tmp_path / "t"
    out.write_text("an earlier trace")
    quiet = "import sys; assert not {'torch', 'traces'} & set(sys.modules)"
    with pytest.raises(TraceError, match="recorded nothing"):
        capture_command([sys.executable, "-c", quiet], out)
    assert capture_command([sys.executable, "-c", "raise SystemExit(3)"], out) == 3
    assert "the command failed before" in capfd.readouterr().err
    assert capture_command(["sh", "-c", "kill -9 $$"], out) == 137
    assert out.read_text() == "an earlier trace"


def test_bad_arguments_are_refused_before_the_job_runs(tmp_path):
    command = ["touch", str(tmp_path / "ran")]
    with pytest.raises(TraceError, match="is a folder"):
        capture_command(command, tmp_path)
    with pytest.raises(TraceError, match="at least 1"):
        capture_command(command, tmp_path / "t", iterations=0)
    with pytest.raises(TraceError, match="cannot run it"):
        capture_command([str(tmp_path / "absent")], tmp_path / "t")
    assert not list(tmp_path.iterdir())


def test_the_command_keeps_nothing_private():
    command = (
        "/home/me/env/bin/torchrun --rdzv-endpoint=node7.lab.example:29400 --nnodes 2 "
        "/home/me/train.py --lr 3e-4 --api-key 12345 --data /home/me/data -phunter2 "
        "HF_TOKEN=hf_abc batch=32 c2VjcmV0cw== https://me:pw@lab.example/run.py --master_addr gpu1"
    )
    assert shareable_command(command.split()) == (
        "torchrun --rdzv-endpoint=... --nnodes 2 train.py --lr 3e-4 --api-key ... --data ... ... "
        "HF_TOKEN=... batch=32 ... ... --master_addr ..."
    )
