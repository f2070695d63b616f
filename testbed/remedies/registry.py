"""Finds the remedies, and reads a name of `--cc` as a controller and its remedy."""

import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from functools import cache

from ccalgos.registry import load_controller
from testbed import remedies
from testbed.errors import ScenarioError
from testbed.remedies.interface import Remedy
from testbed.scenario.arms import Arm


@cache
def all_remedies() -> tuple[type[Remedy], ...]:
    found = pkgutil.walk_packages(remedies.__path__, f"{remedies.__name__}.")
    modules = [importlib.import_module(each.name) for each in found]
    return tuple(
        member
        for module in modules
        for _, member in inspect.getmembers(module, inspect.isclass)
        if issubclass(member, Remedy)
        and member is not Remedy
        and member.__module__ == module.__name__
    )


def remedies_by_suffix() -> dict[str, type[Remedy]]:
    return {remedy.suffix: remedy for remedy in all_remedies() if remedy.suffix}


def load_arm(name: str, variants: Mapping[str, str] | None = None) -> Arm:
    """`variants` replaces built-in controllers by others, as a profile of `flows` does."""
    name = name.strip()
    if "," in name and not name.partition("+")[0].endswith(".py"):
        raise ScenarioError(f"'{name}' is several controllers; name one, or use `testbed compare`")
    stem, _, suffix = name.rpartition("+")
    remedy = remedies_by_suffix().get(suffix) if stem else None
    base, plus, mlcc = (stem if remedy else name).partition("+")
    controller = load_controller((variants or {}).get(base, base) + plus + mlcc)
    if remedy:
        remedy.check_controller(controller)
    return Arm(name, controller, suffix if remedy else None)
