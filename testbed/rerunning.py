"""Run from the copies of the inputs, and check that a result folder repeats."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from testbed.errors import ScenarioError
from testbed.experiment import compare
from testbed.flow_runs import flows
from testbed.results.folder import load_results
from testbed.results.inputs import (
    FOLDER,
    Input,
    renamed_controller,
    renamed_files,
    to_copies,
    write_copies,
)
from testbed.results.naming import renamed_results, renamed_text
from testbed.results.tables import Results
from testbed.results.versions import differences
from testbed.scenario.schema import Settings


@dataclass(frozen=True)
class Copies:
    """Inputs written out for one run, under names that its results must not keep."""

    inputs: Sequence[Input]
    folder: Path

    @property
    def path(self) -> Callable[[str], str]:
        return to_copies(self.inputs, self.folder)

    @property
    def _sources(self) -> dict[str, str]:
        return {str(self.folder / each.copy): each.source for each in self.inputs}

    def restored(self, text: str) -> str:
        """With the inputs' original names in place of their copies'."""
        return renamed_text(text, self._sources)

    def relabelled(self, results: Results, settings: Settings) -> Results:
        restored = renamed_results(results, self._sources)
        return replace(restored, settings=settings, inputs=tuple(self.inputs))


@contextmanager
def unpacked(inputs: Sequence[Input]) -> Iterator[Copies]:
    """Meanwhile, a controller's own modules are imported from their copies."""
    modules = [
        ".".join(Path(each.copy).with_suffix("").parts[1:]).removesuffix(".__init__")
        for each in inputs
        if each.imported_by
    ]
    originals = {name: sys.modules.pop(name) for name in modules if name in sys.modules}
    with TemporaryDirectory() as scratch:
        write_copies(inputs, Path(scratch))
        search_path = sys.path[:]
        sys.path[:0] = [str(Path(scratch, FOLDER))] if modules else []
        try:
            yield Copies(inputs, Path(scratch))
        finally:
            sys.path[:] = search_path
            for name in modules:
                sys.modules.pop(name, None)
            sys.modules.update(originals)


def rerun(folder: str | PathLike[str], *, engine: str | None = None, **options: Any) -> Results:
    """Repeat a result folder from its own files. `summary["rerun"]` says whether all matched.

    Options are `processes`, `prepare`, `pcap_folder` and `progress`, as in `compare`.
    """
    if Path(folder, "sweep.json").exists():
        raise ScenarioError(f"{folder}: is a sweep; name one of the result folders in its runs/")
    earlier = load_results(folder)
    _check_repeatable(earlier, Path(folder), has_prepare=bool(options.get("prepare")))
    if not engine and earlier.summary["engine"] == "native":
        engine = "native"
    with unpacked(earlier.inputs) as copies:
        results = copies.relabelled(_run(earlier, copies, engine, options), earlier.settings)
    differing = _differing_tables(earlier, results)
    verdict = {
        "of": Path(folder).resolve().name,
        "matched": not differing and not results.summary["interrupted"],
        "differing_tables": differing,
        "version_changes": differences(earlier.summary["versions"], results.summary["versions"]),
    }
    return replace(results, summary={**results.summary, "rerun": verdict})


def _check_repeatable(earlier: Results, folder: Path, has_prepare: bool) -> None:
    for each in earlier.inputs:
        if each.content is None or hashlib.sha256(each.content).hexdigest() != each.sha256:
            problem = "missing" if each.content is None else "changed since the run"
            raise ScenarioError(f"{folder / each.copy}: {problem}; restore it from {each.source}")
    if earlier.summary["prepared"] and not has_prepare:
        raise ScenarioError(
            f"{folder}: this run had a `prepare` function, which no folder holds; "
            "pass it again, as in testbed.rerun(folder, prepare=...)"
        )


def _run(earlier: Results, copies: Copies, engine: str | None, options: dict[str, Any]) -> Results:
    summary, table = earlier.summary, renamed_files(earlier.settings, copies.path)
    names = [renamed_controller(name, copies.path) for name in summary["controllers"]]
    options = {**options, "engine": engine, "exact": summary["exact"]}
    options["fast_forward"] = summary.get("fast_forward", False)
    if "jobs" in table:
        return compare(
            table, names, seeds=len(summary["seeds"]), check="check" in earlier.tables, **options
        )
    options.pop("processes", None)
    files = {role: copies.path(name) for role, name in summary["files"].items()}
    options |= {"profile": summary["profile"], "paths": files.get("paths"), "overrides": table}
    return flows(files["topology"], files["flows"], names[0], **options)


def _differing_tables(earlier: Results, later: Results) -> list[str]:
    """If a run was interrupted, only the iterations or flows that it finished are compared."""
    if earlier.summary["interrupted"] or later.summary["interrupted"]:
        name = "flows" if "flows" in earlier.tables else "iterations"
        part, whole = sorted((earlier.tables[name], later.tables[name]), key=len)
        return [] if set(_rows(part)) <= set(_rows(whole)) else [name]
    return [
        name
        for name, table in earlier.tables.items()
        if name not in later.tables or _rows(table) != _rows(later.tables[name])
    ]


def _rows(table: pd.DataFrame) -> list[str]:
    """As text, which keeps every digit and makes gaps equal."""
    return table.to_csv(index=False).splitlines()
