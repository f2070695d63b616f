import csv
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tomli_w
from click.testing import CliRunner

import testbed
from testbed.cli import main
from testbed.errors import ScenarioError
from testbed.results.drafts import drafting

NAMES = ["=cmd()", "NA", "001", 'a "b", c', "two\nlines", "cr\rhere", "'quoted", "-1", " @x", "nan"]


def run(scenario, **options):
    return testbed.compare(scenario, "dcqcn", engine="native", processes=1, **options)


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("names", [NAMES, ["001", "002"]])
def test_names_stay_text_and_tables_round_trip(two_jobs, tmp_path, names):
    results = run(two_jobs(*names, record={"messages": True, "controllers": True}))
    testbed.save_results(results, tmp_path)
    loaded = testbed.load_results(tmp_path)
    assert list(loaded.iterations["job"].unique()) == names
    for name, table in results.tables.items():
        pd.testing.assert_frame_equal(
            loaded.tables[name], table, check_dtype=False, check_exact=True
        )
        with (tmp_path / f"{name}.csv").open(newline="", encoding="utf-8") as file:
            cells = [row.get(key, "") for row in csv.DictReader(file) for key in ("job", "rival")]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


def test_parameters_are_those_that_the_run_used(two_jobs):
    scenario = two_jobs(cc={"ecn_pmax": 0.5})
    scenario["topology"]["nic_gbps"] = 50
    table = testbed.compare(scenario, "dcqcn,dcqcn+mlcc", engine="native").tables["parameters"]
    used = table[table["job"] == "a"].set_index(["cc", "parameter"])["value"]
    assert used["dcqcn", "cc.ecn_pmax"] == 0.5
    assert used["dcqcn+mlcc", "mlcc.phase_gap_us"] == 75  # from the job's 0.1 ms of compute
    assert ("dcqcn", "mlcc.slope") not in used
    assert set(table["nic_gbps"]) == {50}


def test_overwriting_is_asked_for_and_takes_only_our_files(two_jobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.toml").write_text(tomli_w.dumps(two_jobs()))
    command = ["replay", "s.toml", "--engine", "native", "--no-report", "--out", "out"]
    assert CliRunner().invoke(main, [*command, "--set", "record.messages=true"]).exit_code == 0
    for name in ("notes.csv", "figures/mine.png", "inputs/mine.txt"):
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("mine")
    before = files(Path("out"))
    assert CliRunner().invoke(main, command).exit_code == 2
    assert CliRunner().invoke(main, [*command, "--overwrite", "--cc", "nope"]).exit_code == 2
    assert files(Path("out")) == before
    assert CliRunner().invoke(main, [*command, "--overwrite"]).exit_code == 0
    assert set(before) - set(files(Path("out"))) == {"messages.csv"}


def test_a_users_file_under_one_of_our_names_is_never_lost(two_jobs, tmp_path):
    results, mine = run(two_jobs()), tmp_path / "scenario.toml"
    mine.write_text("mine")
    with pytest.raises(ScenarioError, match="not from an earlier run"):
        testbed.save_results(results, tmp_path, overwrite=True)
    mine.rename(tmp_path / "links.csv")
    with pytest.warns(UserWarning, match="links.csv.kept"):
        testbed.save_results(results, tmp_path)
    assert (tmp_path / "links.csv.kept").read_text() == "mine"


def test_two_commands_never_share_a_folder(tmp_path):
    with drafting(tmp_path / "run", numbered=True) as (first, _):
        with drafting(tmp_path / "run", numbered=True) as (second, _):
            assert (first.name, second.name) == ("run", "run-2")
        with pytest.raises(ScenarioError, match="another command"), drafting(first, True):
            pass
    assert not list(tmp_path.iterdir())  # nothing was saved


def test_a_crash_at_any_step_leaves_the_old_results_or_the_new(two_jobs, tmp_path, monkeypatch):
    old, new = run(two_jobs(record={"messages": True})), run(two_jobs("x", "y"))
    folder, moments = tmp_path / "out", []
    testbed.save_results(old, folder)

    def watched(step):
        def copy_then_step(*arguments, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return step(*arguments, **options)

        return copy_then_step

    with monkeypatch.context() as patch:
        for name in ("unlink", "rename", "replace", "write_bytes"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        patch.setattr(shutil, "move", watched(shutil.move))
        testbed.save_results(new, folder, overwrite=True)
    states = set()
    for moment in moments:
        found = testbed.load_results(moment)
        jobs = {job for table in found.tables.values() for job in table.get("job", ())}
        states.add(("".join(sorted(jobs)), (moment / "messages.csv").exists()))
    assert states == {("ab", True), ("xy", False)}
