"""Controllers' hooks as C functions."""

import inspect
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba.extending import register_jitable

from ccalgos.interface import Feedback, Flow
from ccalgos.parameters import ControllerError
from ccalgos.registry import Controller
from testbed.jit.compiler import c_function, numba_type
from testbed.jit.mistakes import CheckingCompiler, explain_refusal
from testbed.jit.numba_internals import NO_ALLOCATION, CFunc, NumbaWarning, restore, saved_copy

_USER_CHECKS = {"pipeline_class": CheckingCompiler, "error_model": "python"}
_jitable: set[Any] = set()
_compiled: dict[Any, CFunc] = {}


def _is_library(module: ModuleType) -> bool:
    """Numba has its own versions of what it supports from Python and NumPy."""
    file = getattr(module, "__file__", None)
    return not module.__name__.startswith("ccalgos") and (
        file is None or any(Path(file).is_relative_to(p) for p in (sys.prefix, sys.base_prefix))
    )


def make_jitable(module: ModuleType) -> None:
    """Let compiled code call the plain functions of a module and of those it imports."""
    if module in _jitable or _is_library(module):
        return
    _jitable.add(module)
    checks = {} if module.__name__.startswith("ccalgos") else _USER_CHECKS
    for value in list(vars(module).values()):
        if inspect.ismodule(value):
            make_jitable(value)
        elif inspect.isfunction(value) and value.__globals__ is vars(module):
            # Without the bounds check, a bad index would overwrite another flow.
            register_jitable(boundscheck=True, forceinline=True, **NO_ALLOCATION, **checks)(value)
        elif inspect.isfunction(value) and value.__module__ in sys.modules:
            make_jitable(sys.modules[value.__module__])


def _do_nothing(flow: Any, state: Any, params: Any) -> None:
    pass


register_jitable(_do_nothing)


def hook_address(controller: Controller, name: str) -> int:
    """The address of `int hook(flow, state, params, feedback)`, which is 0 if the hook failed."""
    hook = controller.hooks.get(name, _do_nothing)
    key = hook if hook is _do_nothing else (hook, controller.module)
    if key not in _compiled:
        _compiled[key] = _compile(controller, name, hook)
    return _compiled[key].address


def _guarded(call: Callable[..., int]) -> Callable[..., int]:
    """A failed call is undone, so that Python can repeat it and find the line."""
    register_jitable(forceinline=True, **NO_ALLOCATION)(call)

    def guarded(flow: Any, state: Any, params: Any, feedback: Any) -> int:
        flow_before, state_before = saved_copy(flow), saved_copy(state)
        is_sound = False
        try:
            call(flow, state, params, feedback)
            is_sound = flow.rate_gbps > 0 and flow.window_bytes > 0
        except Exception:
            pass
        if not is_sound:
            restore(flow, flow_before)
            restore(state, state_before)
        return int(is_sound)

    return guarded


def _compile(controller: Controller, name: str, hook: Callable[..., None]) -> CFunc:
    def with_feedback(flow: Any, state: Any, params: Any, feedback: Any) -> int:
        hook(flow, state, params, feedback)
        return 1

    def without_feedback(flow: Any, state: Any, params: Any, feedback: Any) -> int:
        hook(flow, state, params)
        return 1

    make_jitable(controller.module)
    wrapper: Callable[..., int] = with_feedback if name == "on_feedback" else without_feedback
    wrapper.__qualname__ = f"{controller.module.__name__}.{name}"  # it names the cache file
    records = (Flow, controller.state_class, controller.params_class, Feedback)
    signature = numba.int64(*map(numba_type, records))
    try:
        with warnings.catch_warnings(action="ignore", category=NumbaWarning):
            if controller.builtin:
                return c_function(wrapper, signature, cached=True)
            # A user's file may import others, which no hash of ours would cover.
            return c_function(_guarded(wrapper), signature, cached=False)
    except Exception as error:  # Numba lets many kinds through, such as KeyError for a field
        if controller.builtin:
            raise
        raise ControllerError(explain_refusal(controller, hook, error)) from None
