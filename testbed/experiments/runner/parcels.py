"""A run as bytes, for a process that may be on another machine and have none of its files."""

import copyreg
import importlib
import io
import pickle
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from ccalgos.user_files import run_file
from testbed.errors import ScenarioError, SimulationError
from testbed.experiments.runner.requests import RunRequest
from testbed.results.copies import unpacked
from testbed.results.inputs import Input
from testbed.results.versions import deciding_versions, differences, versions
from testbed.simulation.setup import Report, Setup
from topologies.fabric import Fabric
from traces.graph import Node

_NODE_FIELDS = attrgetter(*(field.name for field in fields(Node)))


class _Packer(pickle.Pickler):
    """A controller's module goes by its name. A trace's many nodes go faster as plain tuples."""

    dispatch_table = copyreg.dispatch_table | {
        ModuleType: lambda module: (importlib.import_module, (module.__name__,)),
        Node: lambda node: (Node, _NODE_FIELDS(node)),
    }


def pack(request: RunRequest) -> bytes:
    """The outer layer is plain data, so that a worker with other code can still say so."""
    setup = request.setup
    _Packer(inner := io.BytesIO()).dump((request.work, setup))
    controllers = (setup.arm.controller, *setup.controllers)
    sources = {each.module.__name__: each.base_name for each in controllers if not each.builtin}
    files = [vars(each) for each in request.controller_files]
    code = deciding_versions(versions(), setup.engine)
    return pickle.dumps((setup.engine, code, sources, files, inner.getvalue()))


def answer(parcel: bytes, report: Report) -> bytes:
    """In the process that simulates."""
    engine, code, sources, files, inner = pickle.loads(parcel)
    if changes := differences(code, deciding_versions(versions(), engine)):
        raise SimulationError(f"the worker's code is not the command's: {'; '.join(changes)}")
    # A forked process has inherited the controllers, and any process keeps those of earlier runs.
    missing = {name: source for name, source in sources.items() if name not in sys.modules}
    if missing:
        work, setup = _opened_with_copies(inner, missing, [Input(**each) for each in files])
    else:
        work, setup = _opened(inner)
    return pickle.dumps(work(setup, report))


def _opened(inner: bytes) -> tuple[Any, Setup]:
    work, setup = pickle.loads(inner)
    jobs = [replace(job, controller=_at_its_file(job.controller)) for job in setup.jobs]
    arm = replace(setup.arm, controller=_at_its_file(setup.arm.controller))
    return work, replace(setup, fabric=_one_object_for(setup.fabric), arm=arm, jobs=jobs)


def _opened_with_copies(
    inner: bytes, sources: dict[str, str], files: Sequence[Input]
) -> tuple[Any, Setup]:
    with unpacked(files) as copies:
        try:
            for name, source in sources.items():
                sys.modules[name] = run_file(Path(copies.path(source)))
        except ValueError as error:
            raise ScenarioError(copies.restored(str(error))) from None
        work, setup = _opened(inner)
        setup.compile()  # while the controllers' own modules can be found
    return work, setup


def _at_its_file(controller: Any) -> Any:
    """The line of a mistake is found by the path of the code that ran, which may be a copy."""
    return controller and replace(controller, source_path=Path(controller.module.__file__))


@lru_cache(maxsize=1)
def _one_object_for(fabric: Fabric) -> Fabric:
    """Runs share a fabric's routes only if they have the same object."""
    return fabric
