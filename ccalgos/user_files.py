"""Run a user's controller file and point out its mistakes."""

import ast
import dataclasses
import difflib
import hashlib
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, get_type_hints

import numpy as np
from pydantic import TypeAdapter, ValidationError

from ccalgos.interface import NetworkDefaults, Signals
from ccalgos.packets import OWN_FIELDS, BasePacket
from ccalgos.parameters import (
    BdpEcnParameters,
    CnpParameters,
    ControllerError,
    EcnParameters,
    Parameters,
)
from ccalgos.receivers import BaseSender
from ccalgos.records import dtype_of

RATE_HOOKS = {
    "start": ("flow", "state", "params"),
    "on_feedback": ("flow", "state", "params", "feedback"),
    "on_timer": ("flow", "state", "params"),
}
HOOKS = {
    **RATE_HOOKS,
    "on_post": ("flow", "state", "params"),
    "on_send": ("flow", "state", "params", "packet"),
    "on_switch": ("port", "state", "params", "packet"),
    "on_data": ("nic", "state", "params", "senders", "packet"),
    "on_nic_timer": ("nic", "state", "params", "senders"),
}

# The classes that a file may declare, and what each must extend.
RECORD_BASES: dict[str, type | None] = {
    "State": None,
    "PortState": None,
    "NicState": None,
    "Packet": BasePacket,
    "Sender": BaseSender,
}

# What has no effect unless the controller asks for the signal.
_SIGNAL_TO_SET = {
    "flow.credit_bytes": "credit",
    "flow.limit_bytes": "credit",
    "flow.priority": "priorities",
    "flow.rank": "priorities",
    "packet.priority": "priorities",
    "packet.entropy": "entropy",
}

# Feedback that stays 0 unless the controller asks for the signal.
_SIGNAL_OF = {
    "marked_bytes": "ecn_echo",
    "cnps": "cnp",
    "hop_time_us": "telemetry",
    "hop_sent_bytes": "telemetry",
    "hop_queue_bytes": "telemetry",
    "hop_rate_gbps": "telemetry",
}


def run_file(path: Path) -> ModuleType:
    """A new module from the file as it is now. No bytecode or module cache is involved."""
    filename = str(path.resolve())
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ControllerError(f"{path}: {error.strerror}") from None
    linecache.cache.pop(filename, None)
    digest = hashlib.sha256(filename.encode() + source).hexdigest()[:16]
    module = ModuleType(f"user_controller_{digest}")
    module.__file__ = filename
    sys.modules[module.__name__] = module  # dataclasses and type hints look their module up
    try:
        exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == filename]
        reason = str(error).partition("\n")[0]
        if isinstance(error, SyntaxError) and not lines:
            lines, reason = [error.lineno], error.msg
        place = f"{path}, line {lines[-1]}" if lines and lines[-1] else str(path)
        raise ControllerError(f"{place}: {type(error).__name__}: {reason}") from None
    return module


def names_used(functions: Iterable[Callable[..., Any]]) -> set[str]:
    """The globals and attributes that these functions, and those they call, mention."""
    names: set[str] = set()
    pending = list(functions)
    seen = set(pending)
    while pending:
        function = pending.pop()
        mentioned = _names_in(function.__code__)
        names |= mentioned
        found = [function.__globals__.get(name) for name in mentioned]
        modules = [vars(value) for value in found if inspect.ismodule(value)]
        found += [module.get(name) for module in modules for name in mentioned]
        new = {value for value in found if inspect.isfunction(value)} - seen
        seen |= new
        pending += new
    return names


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


@lru_cache(maxsize=64)
def hooks_of(module: ModuleType) -> dict[str, Callable[..., None]]:
    """A function that a rate hook calls, with arguments of its own, only shares a hook's name."""
    found = {name: getattr(module, name) for name in HOOKS if hasattr(module, name)}
    rate_hooks = [found[name] for name in RATE_HOOKS if inspect.isfunction(found.get(name))]
    called = names_used(rate_hooks) - RATE_HOOKS.keys()

    def is_helper(name: str) -> bool:
        if name not in called:
            return False
        is_function = inspect.isfunction(found[name])
        return not is_function or tuple(inspect.signature(found[name]).parameters) != HOOKS[name]

    return {name: hook for name, hook in found.items() if not is_helper(name)}


def check_module(module: ModuleType) -> None:
    used, hooks = _check_hooks(module), hooks_of(module)
    signals = getattr(module, "SIGNALS", Signals())
    if not isinstance(signals, Signals):
        raise _error(module, "SIGNALS", "SIGNALS must be like Signals(ecn_echo=True)")
    for name, signal in _SIGNAL_OF.items():
        marks_itself = signal == "ecn_echo" and "on_switch" in hooks
        if name in used and not getattr(signals, signal) and not marks_itself:
            raise _error(module, name, f"{name} stays 0 without SIGNALS = Signals({signal}=True)")
    _check_stores(module, signals)
    if "timer_us" in used and not hooks.keys() & {"on_timer", "on_nic_timer", "on_data"}:
        raise _error(module, "timer_us", f"a timer needs {_definition('on_timer')}")
    if "on_nic_timer" in hooks and "on_data" not in hooks:
        raise _error(module, "on_nic_timer", f"only {_definition('on_data')} can start this timer")
    _check_network(module)
    match getattr(module, "MLCC_LINE", (1, 1)):
        case (int() | float(), int() | float()):
            pass
        case _:
            raise _error(module, "MLCC_LINE", "MLCC_LINE must be (slope, intercept)")
    if hasattr(module, "Params"):
        _check_params(module, signals)
    for name in RECORD_BASES if hooks.keys() - RATE_HOOKS else ["State"]:
        # Without a receiver, a file may use that name for something else, as DCQCN does.
        if hasattr(module, name) and (name != "Sender" or "on_data" in hooks):
            _check_record(module, name)


def _definition(hook: str) -> str:
    return f"def {hook}({', '.join(HOOKS[hook])})"


def _check_stores(module: ModuleType, signals: Signals) -> None:
    timers = {"flow.timer_us": "on_timer", "nic.timer_us": "on_nic_timer"}
    for node in ast.walk(ast.parse(Path(str(module.__file__)).read_bytes())):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            field, place = ast.unparse(node), f"{module.__file__}, line {node.lineno}"
            if (signal := _SIGNAL_TO_SET.get(field)) and not getattr(signals, signal):
                raise ControllerError(
                    f"{place}: {field} has no effect without SIGNALS = Signals({signal}=True)"
                )
            if field in timers and not hasattr(module, timers[field]):
                raise ControllerError(f"{place}: a timer needs {_definition(timers[field])}")


def _check_network(module: ModuleType) -> None:
    network = getattr(module, "NETWORK", None)
    if isinstance(network, dict):
        raise _error(module, "NETWORK", "NETWORK must be like NetworkDefaults(trimming=True)")
    if isinstance(network, NetworkDefaults):
        try:
            TypeAdapter(NetworkDefaults).validate_python(dataclasses.asdict(network))
        except ValidationError as error:
            first = error.errors()[0]
            raise _error(module, "NETWORK", f"{first['loc'][0]}: {first['msg']}") from None


def _check_hooks(module: ModuleType) -> set[str]:
    """Return the names that the hooks use."""
    hooks = hooks_of(module)
    for name, hook in hooks.items():
        if not inspect.isfunction(hook) or not _takes(hook, HOOKS[name]):
            raise _error(module, name, f"this hook must be a plain function: {_definition(name)}")
    used = names_used(hooks.values())
    for name, value in vars(module).items():
        if inspect.isfunction(value) and value.__module__ == module.__name__:
            if name in used or value in hooks.values():
                continue
            close = difflib.get_close_matches(name.lower(), HOOKS.keys() - hooks, cutoff=0.75)
            if close or name.startswith("on_") or name in ("init", "setup"):
                hint = f"did you mean {close[0]}?" if close else f"hooks: {', '.join(HOOKS)}"
                raise _error(module, name, f"{name} is not a hook and nothing calls it; {hint}")
    if "on_feedback" not in hooks:
        raise ControllerError(
            f"{module.__file__}: add def on_feedback(flow, state, params, feedback)"
        )
    return used


def _takes(hook: Callable[..., Any], expected: tuple[str, ...]) -> bool:
    """Arguments may be renamed, but one of our names in the wrong place is a mistake."""
    arguments = inspect.signature(hook).parameters.values()
    return len(arguments) == len(expected) and all(
        argument.kind <= argument.POSITIONAL_OR_KEYWORD
        and (argument.name == name or argument.name not in expected)
        for argument, name in zip(arguments, expected, strict=True)
    )


def _check_params(module: ModuleType, signals: Signals) -> None:
    base = CnpParameters if signals.cnp else EcnParameters if signals.ecn_echo else Parameters
    allowed = (base, BdpEcnParameters) if base is EcnParameters else base
    if not (inspect.isclass(module.Params) and issubclass(module.Params, allowed)):
        fix = f"write class Params({base.__name__}), which ccalgos.parameters provides"
        raise _error(module, "class Params", fix)
    for name, field in module.Params.model_fields.items():
        if field.annotation not in (int, float, bool):
            raise _error(module, name, f"Params.{name} must be an int, float or bool")


def _check_record(module: ModuleType, title: str) -> None:
    record_class, base = getattr(module, title), RECORD_BASES[title]
    if base and not (inspect.isclass(record_class) and issubclass(record_class, base)):
        fix = f"write class {title}({base.__name__}), which {base.__module__} provides"
        raise _error(module, title, fix)
    try:
        hints = get_type_hints(record_class, include_extras=True)
    except (NameError, TypeError, AttributeError) as error:
        raise _error(module, title, f"{title} must be an annotated class: {error}") from None
    given = get_type_hints(base) if base else {}
    fields = getattr(record_class, "__dataclass_fields__", {})
    for name, hint in hints.items():
        if name in given:
            if hint is not given[name]:
                raise _error(module, name, f"every {title} has {name} already; rename this field")
            continue
        if not _is_numeric(hint):
            raise _error(module, name, f"{title}.{name} must be an int, float, bool or PerHop")
        default = fields[name].default if name in fields else getattr(record_class, name, 0)
        if default not in (0, None, dataclasses.MISSING):
            place = f"state.{name} in start()" if title == "State" else f"{name} in a hook"
            raise _error(module, name, f"{title} starts zeroed, so set {place}")
    if base is BasePacket and dtype_of(record_class).itemsize > (
        dtype_of(BasePacket).itemsize + 8 * OWN_FIELDS
    ):
        raise _error(module, title, f"a packet has room for {OWN_FIELDS} numbers of your own")


def _is_numeric(hint: Any) -> bool:
    try:
        layout = dtype_of(type("Field", (), {"__annotations__": {"value": hint}}))
    except (NameError, TypeError, ValueError, RecursionError):
        return False
    return _holds_numbers(layout)


def _holds_numbers(layout: np.dtype[Any]) -> bool:
    if layout.names:
        return all(_holds_numbers(layout[name]) for name in layout.names)
    return layout.base.kind in "biuf"


def _error(module: ModuleType, name: str, message: str) -> ControllerError:
    """An error at the line that defines `name`, or else at its first mention."""
    filename = str(module.__file__)
    lines = linecache.getlines(filename)
    for pattern in (rf"^\s*(def |class )?{name}\s*[(:=]", rf"\b{name}\b"):
        for number, line in enumerate(lines, 1):
            if re.search(pattern, line):
                return ControllerError(f"{filename}, line {number}: {message}")
    return ControllerError(f"{filename}: {message}")
