"""A result folder gets published, so it must not name the folders that its inputs came from."""

from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

import testbed
from testbed.cli import main
from testbed.results.inputs import Input
from testbed.results.naming import renamed_text, short_names

PRIVATE = "home-of-someone"
CONTROLLER = "def on_feedback(flow, state, params, feedback):\n    flow.rate_gbps = {}\n"
FILES = {
    "topology.txt": "5 1 4\n4\n" + "".join(f"{host} 4 100Gbps 1us 0\n" for host in range(4)),
    "flows.txt": "1\n0 2 3 100 90000 0\n",
    "sizes.txt": "1000 0\n90000 100\n",
    "private_helper.py": "RATE = 60\n",
    "mine.py": "from private_helper import RATE\n" + CONTROLLER.format("RATE"),
    "old/mine.py": CONTROLLER.format(5),
    "s.toml": """
        iterations = 2
        controller = "mine.py"
        topology = { kind = "file", path = "topology.txt" }
        background = { cdf = "sizes.txt", load = 0.01 }
        jobs = [{ trace = "job.trace", ranks = 2, compute_scale = 0.01 }]
    """,
}


@pytest.fixture
def home(input_folder, monkeypatch):
    folder = input_folder(PRIVATE, FILES, "job.trace")
    monkeypatch.chdir(folder)
    return folder


def run(*arguments):
    done = CliRunner().invoke(main, [*map(str, arguments), "--engine", "native"])
    assert done.exit_code == 0, done.output


def leaks(*folders):
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return [str(path) for path in files if PRIVATE.encode() in bytes(path) + path.read_bytes()]


def test_a_replay_its_report_and_its_rerun(home):
    run("replay", "s.toml", "--out", "first")
    run("rerun", home / "first", "--out", "again", "--no-report")
    assert not leaks("first", "again")
    assert set(pd.read_csv("again/statistics.csv")["cc"]) == {"mine.py"}


def test_flows_and_their_rerun(home):
    run("flows", home / "topology.txt", "flows.txt", "--cc", home / "mine.py", "--out", "first")
    run("rerun", "first", "--out", "again")
    assert not leaks("first", "again")


def test_controllers_of_one_name_stay_apart(home):
    given = [str(home / "mine.py"), str(home / "old/mine.py")]
    options = {"overrides": {"controller": "absent.py"}, "engine": "native", "processes": 1}
    results = testbed.compare("s.toml", given, **options)
    testbed.save_results(results, "first")
    assert list(results.runs["cc"]) == given
    assert not leaks("first")
    saved = testbed.load_results("first").iterations["cc"].unique()
    assert [Path("first", name).read_text() for name in saved] == [
        Path(name).read_text() for name in given
    ]
    assert testbed.rerun("first", processes=1).summary["rerun"]["matched"]


@pytest.mark.usefixtures("needs_ns3")
def test_the_names_of_pcap_files(home):
    options = ["--pcap", "gpu0-switch4", "--no-report", "--out", "first"]
    assert CliRunner().invoke(main, ["replay", "s.toml", *options]).exit_code == 0
    assert list(Path("first/pcap").iterdir())
    assert not leaks("first")


def test_a_sweep(home):
    vary = f"jobs.trace={home / 'job.trace'}"
    run("sweep", "s.toml", "--vary", vary, "--processes", 1, "--out", "out")
    assert not leaks("out")
    (row,) = pd.read_csv("out/sweep.csv").to_dict("records")
    assert (row["jobs.trace"], row["cc"]) == ("job.trace", "mine.py")


def test_a_folder_that_has_absolute_paths_repeats_without_them(home, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("testbed.results.folder.publishable", lambda results: results)
        testbed.save_results(testbed.replay("s.toml", engine="native", processes=1), "first")
    assert leaks("first")
    run("rerun", "first", "--out", "again", "--no-report")
    assert not leaks("again")


def test_relative_paths_stay_as_typed_and_distinct():
    copies = {"/a/cc.py": "inputs/cc.py", "inputs/cc.py": "inputs/1/cc.py", "../a/cc.py": "other"}
    names = short_names(Input(source, copy, "", b"") for source, copy in copies.items())
    assert renamed_text(list(copies), names) == ["./inputs/cc.py", "inputs/cc.py", "../a/cc.py"]
