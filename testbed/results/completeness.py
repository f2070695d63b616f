"""Whether a result table still has all its rows.

A hash would not do: a spreadsheet that saves a table again changes its line ends, quotes and
digits, and that table must still open.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd

from testbed.errors import ScenarioError

FIX = "restore the file, or run the command again"
_RUN = ["cc", "seed"]


@dataclass(frozen=True)
class TableSize:
    """A table as it was written."""

    rows: int
    size_bytes: int
    last_line_at: int  # the offset of its first byte


def size_of(content: bytes, rows: int) -> TableSize:
    return TableSize(rows, len(content), content.rfind(b"\n", 0, -1) + 1)


def check_table(path: Path, table: pd.DataFrame, written: TableSize | None) -> None:
    """`written` is None for a folder from before sizes were recorded."""
    if written and len(table) != written.rows:
        refuse_table(path, f"has {len(table):,} rows, but {written.rows:,} were written")
    content = path.read_bytes()
    if content.endswith((b"\n", b"\r")):
        return
    # Some spreadsheets leave out the last line end too, but they end the other lines in CR LF.
    if written:
        is_unmoved = content.rfind(b"\n") + 1 == written.last_line_at
        is_cut = is_unmoved and len(content) < written.size_bytes - 1
    else:
        is_cut = b"\r" not in content
    if is_cut:
        refuse_table(path, "is cut short in its last line")


def check_against_totals(
    folder: Path, tables: Mapping[str, pd.DataFrame], summary: Mapping[str, Any]
) -> None:
    """For a folder without recorded sizes: the rows that its summary implies."""
    for name, lack in _lacks(tables, summary):
        refuse_table(folder / f"{name}.csv", f"lacks {lack}")


def _lacks(
    tables: Mapping[str, pd.DataFrame], summary: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    finished = [run for run in summary["runs"] if run["finished"]]
    if "flows" in tables:
        if tables["flows"]["size_bytes"].sum() < sum(run["delivered_bytes"] for run in finished):
            yield "flows", "some of the flows that were delivered"
        return
    for name in ("iterations", "breakdown", "counters"):
        counts = tables[name].groupby([*_RUN, "job"]).size()
        for run in finished:
            for job in summary["jobs"]:
                expected = 1 if name == "counters" else job["iterations"]
                if counts.get((run["cc"], run["seed"], job["name"]), 0) < expected:
                    yield name, f"rows of {job['name']} under {run['cc']}, seed {run['seed']}"
    # The summary does not say how far an interrupted run came, but these two tables must agree.
    for name, other in (("iterations", "breakdown"), ("breakdown", "iterations")):
        if len(tables[name]) < len(tables[other]):
            yield name, f"rows that {other}.csv has"
    for name in ("links", "parameters"):
        present = set(tables[name][_RUN].itertuples(index=False, name=None))
        for run in finished:
            if run["sending_endpoints"] and (run["cc"], run["seed"]) not in present:
                yield name, f"the rows of {run['cc']}, seed {run['seed']}"


def refuse_table(path: Path, problem: str) -> NoReturn:
    raise ScenarioError(f"{path}: {problem}; {FIX}")
