"""Runs at the start of every Python process of a captured command, by way of PYTHONPATH.

Unless a GPU is to be emulated, it loads nothing until the process calls `init_process_group`. Any
Python 3 may run it.
"""

import atexit
import functools
import gc
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
C10D = "torch.distributed.distributed_c10d"
ADAPTED_FOR_A_GPU = (
    "torch",
    "torch.distributed.launcher.api",
    "torch.nn.attention.flex_attention",
    "deepspeed.ops.adam.fused_adam",
    "safetensors.torch",
)

_borrowed: "dict[str, Any]" = {}


def _load(spec: Any) -> None:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _session() -> Any:
    return importlib.import_module("traces.capture.session")


def _swap_traces(modules: "dict[str, Any]") -> "dict[str, Any]":
    """Put `modules` in the place of the loaded `traces` package, and return that."""
    names = [name for name in sys.modules if name.partition(".")[0] == "traces"]
    removed = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return removed


def _in_session(action: Any) -> None:
    """Use the job's own cc-testbed if it has one, so that its helpers reach the recorder."""
    spec = importlib.util.find_spec("traces")
    folders = (spec and spec.submodule_search_locations) or ()
    if any(Path(folder, "capture", "boot", "sitecustomize.py").exists() for folder in folders):
        action(_session())
        return
    # Borrow the name for a moment: the job may have a `traces` of its own.
    theirs = _swap_traces(_borrowed)
    try:
        if not _borrowed:
            _load(importlib.util.spec_from_file_location("traces", HERE.parents[1] / "__init__.py"))
        action(_session())
    finally:
        _borrowed.update(_swap_traces(theirs))


def _then_capture(init_process_group: Any) -> Any:
    @functools.wraps(init_process_group)
    def init_and_capture(*args: Any, **kwargs: Any) -> Any:
        result = init_process_group(*args, **kwargs)
        try:
            _in_session(lambda session: session.start_from_environment())
        except Exception as error:
            print("cc-testbed: this process is not captured:", repr(error), file=sys.stderr)
        return result

    return init_and_capture


def _wrap_init(c10d: Any) -> None:
    c10d.init_process_group = _then_capture(c10d.init_process_group)


def _adapt(module: Any) -> None:
    _in_session(lambda session: session.adapt_module(module))


class _Finder:
    """Changes modules as they are defined, before anyone can import from them by name."""

    def __init__(self, changes: "dict[str, Any]") -> None:
        self.changes = changes

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name in self.changes and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_wrap(module: Any) -> None:
            execute(module)
            self.changes[name](module)

        spec.loader.exec_module = execute_and_wrap
        return spec


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec:
        _load(spec)


if __name__ == "sitecustomize":
    _changes: "dict[str, Any]" = {C10D: _wrap_init}
    if "CC_TESTBED_GPU" in os.environ:
        _changes.update(dict.fromkeys(ADAPTED_FOR_A_GPU, _adapt))
    if "CC_TESTBED_DRY_SCRATCH" in os.environ:
        # A dry rank's tensors hold no data, so their cycles can wait. That saves it a second.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        _load(
            importlib.util.spec_from_file_location("cc_testbed_files", HERE.parent / "dry/files.py")
        )
        sys.modules["cc_testbed_files"].install(os.environ["CC_TESTBED_DRY_SCRATCH"])
    sys.meta_path.insert(0, _Finder(_changes))
    _run_hidden_sitecustomize()
