"""A table that lost rows is refused, and one that a spreadsheet saved again is not."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest

import testbed
from testbed.errors import ScenarioError

OLD_FOLDER = Path(__file__).parents[1] / "release" / "fixtures" / "results-v1"


def lines(content):
    return content.splitlines(keepends=True)


DAMAGE = {
    "last row gone": lambda content: b"".join(lines(content)[:-1]),
    "inner row gone": lambda content: b"".join(lines(content)[:2] + lines(content)[3:]),
    "row cleared": lambda content: b"".join([*lines(content)[:-1], b",,,,,,\n"]),
    "cut in the last number": lambda content: content[:-3],
    "cut in half": lambda content: content[: len(content) // 2],
    "cut in the header": lambda content: content[:5],
    "emptied": lambda content: b"",
}


def save_as_a_spreadsheet_would(path, ends_its_last_line):
    def shown(cell):
        try:
            return f"{float(cell):.10G}"
        except ValueError:
            return cell

    rows = [list(map(shown, row)) for row in csv.reader(path.read_text().splitlines())]
    csv.writer(text := io.StringIO()).writerows(rows)
    content = text.getvalue() if ends_its_last_line else text.getvalue().rstrip()
    path.write_bytes(content.encode("utf-8-sig"))


@pytest.fixture(params=["new", "old"])
def folder(request, two_jobs, tmp_path):
    if request.param == "old":
        return shutil.copytree(OLD_FOLDER, tmp_path / "out")
    testbed.save_results(testbed.replay(two_jobs(), engine="native", processes=1), tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_iterations_are_refused(folder, damage):
    table = folder / "iterations.csv"
    table.write_bytes(DAMAGE[damage](table.read_bytes()))
    with pytest.raises(ScenarioError, match=r"iterations\.csv: .*restore"):
        testbed.load_results(folder)


def test_every_table_is_checked(two_jobs, tmp_path):
    results = testbed.replay(two_jobs(record={"messages": True}), engine="native", processes=1)
    testbed.save_results(results, tmp_path)
    for name in results.tables:
        whole = (path := tmp_path / f"{name}.csv").read_bytes()
        path.write_bytes(DAMAGE["last row gone"](whole))
        with pytest.raises(ScenarioError, match=f"{name}.csv"):
            testbed.load_results(tmp_path)
        path.write_bytes(whole)


def test_an_old_folder_of_flows_is_checked_by_its_bytes(run_flows, tmp_path):
    results = run_flows(2, [(0, 2), (1, 2)], [(0, 1, 5000), (1, 0, 1)])
    testbed.save_results(results, folder := tmp_path / "out")
    summary = json.loads((folder / "summary.json").read_text())
    del summary["table_sizes"]
    (folder / "summary.json").write_text(json.dumps(summary))
    assert len(testbed.load_results(folder).flows) == 2
    (folder / "flows.csv").write_bytes(DAMAGE["last row gone"]((folder / "flows.csv").read_bytes()))
    with pytest.raises(ScenarioError, match=r"flows\.csv: lacks"):
        testbed.load_results(folder)


@pytest.mark.parametrize("ends_its_last_line", [True, False])
def test_tables_that_a_spreadsheet_saved_again_open(folder, ends_its_last_line):
    before = testbed.load_results(folder)
    for name in before.tables:
        save_as_a_spreadsheet_would(folder / f"{name}.csv", ends_its_last_line)
    means_s = testbed.load_results(folder).statistics()["mean_s"]
    assert list(means_s) == pytest.approx(list(before.statistics()["mean_s"]))


def test_report_refuses_and_names_the_table(folder, installed):
    table = folder / "iterations.csv"
    table.write_bytes(DAMAGE["last row gone"](table.read_bytes()))
    done = installed.run("report", folder)
    assert done.returncode == 2
    assert done.stderr.startswith(f"Error: {table}: ")
    assert not (folder / "report.html").exists()
