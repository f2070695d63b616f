"""Replace a folder's results as a whole, and touch no file that is not ours.

New files are written to a draft. One rename marks the draft as complete, and only then do the old
files go; whoever next opens the folder finishes a move that a crash cut short. A manifest lists
the files that are ours.
"""

import itertools
import json
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from testbed.errors import ScenarioError
from testbed.interrupts import uninterrupted
from testbed.results.writing import naming_in_errors, write_whole

SUMMARY, SCENARIO = "summary.json", "scenario.toml"
MANIFEST, LOCK, DRAFT, INCOMING = ".files.json", ".lock", ".draft", ".incoming"
FINISHED_RUNS = ".runs"  # of a command that has not ended yet


def _check_unused(folder: Path, overwrite: bool) -> None:
    """Before the run, so that none is wasted."""
    if folder.exists() and not folder.is_dir():
        raise ScenarioError(f"{folder}: is a file; --out names a folder")
    ours = _listed(folder) | _listed(folder / INCOMING)
    names = (SUMMARY, SCENARIO, "iterations.csv", "flows.csv", "sweep.json")
    if foreign := [name for name in names if name not in ours and (folder / name).exists()]:
        raise ScenarioError(
            f"{folder}: its {foreign[0]} is not from an earlier run; choose another --out"
        )
    if ours and not overwrite:
        raise ScenarioError(
            f"{folder}: already holds results; choose another --out, or --overwrite"
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One command at a time. The system drops the lock of one that is killed."""
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ScenarioError(
            f"{folder}: another command is writing there; choose another --out"
        ) from None
    try:
        with naming_in_errors(folder):
            yield
    finally:
        lock.release()


def _new_folder(first_choice: Path) -> Path:
    """Make NAME, or else NAME-2 and so on. Two commands never get the same one."""
    first_choice.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = Path(f"{first_choice}-{number}") if number > 1 else first_choice
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


@contextmanager
def drafting(
    folder: Path, overwrite: bool = False, numbered: bool = False, resumes: bool = False
) -> Iterator[tuple[Path, Path]]:
    """Gives the folder, which `numbered` makes anew, and a draft to write its files in.

    The draft takes the place of the old results if it holds a summary, even after an error.
    With `resumes`, the results of an unfinished experiment need no `overwrite`.
    """
    is_new = numbered or not folder.exists()
    folder = _new_folder(folder) if numbered else folder
    _check_unused(folder, overwrite=True)
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / DRAFT
    with locked(folder):
        _move_in(folder)
        _check_unused(folder, overwrite or (resumes and bool(unfinished_experiment(folder))))
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            yield folder, draft
        finally:
            with uninterrupted():
                if (draft / SUMMARY).exists():
                    _write_manifest(draft, _files_in(draft))
                    draft.rename(folder / INCOMING)
                    _move_in(folder)
                shutil.rmtree(draft, ignore_errors=True)
                if is_new and [path.name for path in folder.iterdir()] == [LOCK]:
                    shutil.rmtree(folder, ignore_errors=True)


def unfinished_experiment(folder: Path) -> str | None:
    """The id of the experiment whose results are in `folder`, if its command did not end."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        is_unfinished = summary["interrupted"] or (folder / FINISHED_RUNS).exists()
        return summary["experiment_id"] if is_unfinished else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def recover(folder: Path) -> None:
    if (folder / INCOMING).exists():
        with locked(folder):
            _move_in(folder)


def add_to_manifest(folder: Path, files: Iterable[Path]) -> None:
    """Files written into a result folder later, which go when its results are replaced."""
    added = {file.relative_to(folder).as_posix() for file in files}
    _write_manifest(folder, _listed(folder) | added)


def _files_in(folder: Path) -> set[str]:
    files = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return set(files) - {MANIFEST, LOCK}


def _listed(folder: Path) -> set[str]:
    """Result folders are passed around, so a name that leads out of one is not believed."""
    if not (folder / MANIFEST).is_file():
        return set()
    try:
        names = json.loads((folder / MANIFEST).read_bytes())
        inside = folder.resolve()
        return {name for name in names if (folder / name).resolve().is_relative_to(inside)}
    except (ValueError, TypeError):
        raise ScenarioError(f"{folder / MANIFEST}: damaged; choose another --out") from None


def _write_manifest(folder: Path, names: set[str]) -> None:
    write_whole(folder / MANIFEST, json.dumps(sorted(names), indent=1).encode())


def _move_in(folder: Path) -> None:
    """Every step can be repeated."""
    incoming = folder / INCOMING
    if not incoming.exists():
        return
    if (incoming / MANIFEST).exists():
        for name in _listed(folder):
            (folder / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                _remove_if_empty(folder / parent)
        (incoming / MANIFEST).replace(folder / MANIFEST)
    for name in sorted(_files_in(incoming), key=lambda name: name == SUMMARY):
        _move(incoming / name, folder / name)
    shutil.rmtree(incoming)


def _move(file: Path, target: Path) -> None:
    """A file of the user's that is in the way is kept under another name."""
    if target.exists():
        names = (Path(f"{target}.kept{number or ''}") for number in itertools.count())
        kept = target.rename(next(name for name in names if not name.exists()))
        warnings.warn(f"{target} was not from an earlier run; it is now {kept.name}", stacklevel=2)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(file, target)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
