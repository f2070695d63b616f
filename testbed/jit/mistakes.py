"""Finding the line of a mistake in a user's controller."""

import ast
import inspect
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import types

from ccalgos.interface import Feedback, Flow
from ccalgos.registry import Controller
from ccalgos.user_files import HOOKS
from testbed.jit.compiler import numba_type
from testbed.jit.numba_internals import (
    Assign,
    Return,
    SetAttr,
    SourceLocation,
    Yield,
    checking_compiler,
)

_POSITIVE = ("rate_gbps", "window_bytes")
_SETTABLE = (*_POSITIVE, "timer_us")
_UNDEFINED = r"name '(\w+)' is not defined"
_REASONS = (
    (r"Refused: ([^\n]*)", "{}"),
    (r"^KeyError: '(\w+)'", "there is no field '{}'; check its spelling, or declare it"),
    (r"^AttributeError: (module .*)", "{}"),
    (_UNDEFINED, "'{}' is not defined"),
    (r"Untyped global name '(\w+)'", "'{}' cannot be used in compiled code"),
    (r"reflected list|NRT required", "hooks cannot use lists, strings or arrays; try a tuple"),
)


def _refusal(step: Any, type_of: Any, function_name: str) -> str | None:
    """Refuses what Numba would accept, but run otherwise than its author meant."""
    is_hook = function_name in HOOKS
    if isinstance(step, SetAttr):
        return _bad_store(type_of[step.target.name], step.attr, type_of[step.value.name])
    if isinstance(step, Return) and is_hook and type_of[step.value.name] != types.none:
        return "a hook returns nothing; set flow.rate_gbps or flow.window_bytes"
    if isinstance(step, Assign):
        made = type_of[step.target.name]
        if isinstance(step.value, Yield):
            return "hooks cannot yield; keep what must last in State"
        if isinstance(made, types.Module) and made.pymod.__name__.endswith("random"):
            return "`random` would make runs unrepeatable; keep a generator of your own in State"
    return None


def _bad_store(record: Any, name: str, value: Any) -> str | None:
    if record == numba_type(Feedback) or (record == numba_type(Flow) and name not in _SETTABLE):
        return f"{name} is read-only; hooks set their state and flow's {', '.join(_SETTABLE)}"
    field = record.typeof(name)
    if isinstance(field, types.Number | types.Boolean) != isinstance(
        value, types.Number | types.Boolean
    ):
        return f"{name} cannot hold a value of this type"
    if isinstance(value, types.Float) and not isinstance(field, types.Float):
        return f"{name} would lose this float's fraction; declare it a float, or use int()"
    return None


CheckingCompiler = checking_compiler(_refusal)


def _refused_line(path: Path, report: str, error: Exception) -> int | None:
    """Numba's report nests a page per call; the first line of the user's is the innermost."""
    if found := re.search(_UNDEFINED, report):  # reported at its function's first line
        names = (
            node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Name)
        )
        uses = (n for n in names if n.id == found[1] and isinstance(n.ctx, ast.Load))
        return min((use.lineno for use in uses), default=None)
    if found := re.search(rf'\b{re.escape(path.name)}(?:", line | \()(\d+)', report):
        return int(found[1])
    # An error that is not Numba's own names no line, but the frames that it passed hold one.
    places = [frame.f_locals.get("loc") for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [at.line for at in places if isinstance(at, SourceLocation) and at.filename == str(path)]
    return own[-1] if own else None


def explain_refusal(controller: Controller, hook: Callable[..., None], error: Exception) -> str:
    report = re.sub(r"\x1b\[[\d;]*m", "", f"{type(error).__name__}: {error}")
    line = _refused_line(controller.source_path, report, error) or hook.__code__.co_firstlineno
    place = f"{controller.base_name}, line {line}"
    for pattern, reason in _REASONS:
        if found := re.search(pattern, report):
            return f"{place}: {reason.format(*found.groups())}"
    return (
        f"{place}: this cannot be compiled; hooks may use numbers, their arguments' fields, "
        "`math`, and functions that do the same"
    )


class _Fields:
    """A record as a hook sees it, with Python's own numbers and so its errors."""

    def __init__(self, record: Any) -> None:
        vars(self)["_set_by"] = {}
        for name in record.dtype.names or ():
            value = record[name]
            vars(self)[name] = _Fields(value) if value.dtype.names else value.tolist()

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        vars(self)["_set_by"][name] = traceback.extract_stack(inspect.currentframe())


def explain_failure(controller: Controller, name: str, *records: Any) -> str:
    """Compiled code keeps no traceback, so run the hook again in Python to find the line."""
    hook, arguments = controller.hooks[name], [_Fields(record) for record in records]

    def place(frames: Any) -> str:
        own = [frame.lineno for frame in frames if frame.filename == str(controller.source_path)]
        return f"{controller.base_name}, line {own[-1] if own else hook.__code__.co_firstlineno}"

    try:
        hook(*arguments[: hook.__code__.co_argcount])
    except Exception as error:
        return (
            f"{place(traceback.extract_tb(error.__traceback__))}: {type(error).__name__}: {error}"
        )
    flow = vars(arguments[0])
    for field in _POSITIVE:
        if not (isinstance(flow[field], int | float) and flow[field] > 0):
            where = place(flow["_set_by"].get(field, ()))
            return f"{where}: flow.{field} became {flow[field]:g}; it must stay above 0"
    return f"{place(())}: {name} raised an error, or left a rate or window that is not above 0"
