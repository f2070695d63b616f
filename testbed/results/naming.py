"""Other names for the inputs, throughout a set of results.

Results get published, so saved ones name no folder of the machine that made them.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from testbed.results.inputs import Input
from testbed.results.tables import Results


def renamed_text(value: Any, names: Mapping[str, str]) -> Any:
    """Any JSON value, with each path in `names` replaced wherever its texts mention it."""
    if isinstance(value, dict):
        return {key: renamed_text(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [renamed_text(item, names) for item in value]
    if not (isinstance(value, str) and names):
        return value
    paths = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    whole_path = rf"(?<![\w.~/-])(?:{paths})(?![\w/])"
    return re.sub(whole_path, lambda match: names[match[0]], value)


def renamed_results(results: Results, names: Mapping[str, str]) -> Results:
    """In the summary, and in the tables' `cc`, which may be a controller's file."""
    labels = {name: renamed_text(name, names) for name in results.summary["controllers"]}
    changed = {name: label for name, label in labels.items() if label != name}
    tables = {
        name: table.replace({"cc": changed}) if changed and "cc" in table else table
        for name, table in results.tables.items()
    }
    return replace(results, summary=renamed_text(results.summary, names), tables=tables)


def short_names(inputs: Iterable[Input]) -> dict[str, str]:
    """For each absolute path: its file's name or, if two inputs have that name, its copy."""
    copies = {each.source: each.copy for each in inputs}
    file_names = Counter(Path(source).name for source in copies)
    names = {}
    for source, copy in copies.items():
        if (path := Path(source)).is_absolute():
            names[source] = path.name if file_names[path.name] == 1 else copy
            while names[source] in copies:  # another input was given by that relative path
                names[source] = f"./{names[source]}"
    return names


def _copy_marks(inputs: Iterable[Input]) -> list[tuple[str, str]]:
    """Each absolute path as JSON writes it, and what stands for it. The longest come first."""
    marks = [
        (json.dumps(each.source)[1:-1], json.dumps(f"\0{each.copy}\0")[1:-1])
        for each in inputs
        if Path(each.source).is_absolute()
    ]
    return sorted(marks, key=lambda pair: -len(pair[0]))


def with_copy_names(json_text: str, inputs: Iterable[Input]) -> str:
    """The same wherever the inputs are. `with_source_names` undoes it."""
    for source, mark in _copy_marks(inputs):
        json_text = json_text.replace(source, mark)
    return json_text


def with_source_names(json_text: str, inputs: Iterable[Input]) -> str:
    for source, mark in _copy_marks(inputs):
        json_text = json_text.replace(mark, source)
    return json_text


def publishable(results: Results) -> Results:
    """Without absolute paths, except in `settings`, whose files must still be found."""
    names = short_names(results.inputs)
    inputs = tuple(
        replace(
            each,
            source=names.get(each.source, each.source),
            imported_by=renamed_text(each.imported_by, names),
        )
        for each in results.inputs
    )
    return replace(renamed_results(results, names), inputs=inputs)
