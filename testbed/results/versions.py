"""Which code gave a result."""

import hashlib
import importlib.metadata
import importlib.util
import platform
from collections.abc import Mapping
from pathlib import Path

PACKAGES = ("ccalgos", "testbed", "topologies", "traces")


def _source_hash() -> str:
    """Of our files as they are on disk: researchers edit them without changing the version."""
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for package in PACKAGES:
        for path in sorted([*(root / package).rglob("*.py"), *(root / package).rglob("*.cc")]):
            digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


def versions_on_disk() -> dict[str, str]:
    installed = [name for name in ("numba", "numpy", "ns3") if importlib.util.find_spec(name)]
    found = {name: importlib.metadata.version(name) for name in ("cc-testbed", *installed)}
    return {**found, "python": platform.python_version(), "source": _source_hash()}


_LOADED = versions_on_disk()  # an edit during a run does not change the code that runs


def versions() -> dict[str, str]:
    return dict(_LOADED)


def deciding_versions(found: Mapping[str, str], engine: str) -> dict[str, str]:
    """Without what no number depends on: Python's patch level, and an ns-3 that is not used."""
    kept = {name: version for name, version in found.items() if name != "ns3" or engine == "ns3"}
    return {**kept, "python": found["python"].rpartition(".")[0]}


def differences(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Such as "numpy 2.1.0 -> 2.2.0"."""
    return [
        f"{name} {then.get(name, 'absent')} -> {now.get(name, 'absent')}"
        for name in {**then, **now}
        if then.get(name) != now.get(name)
    ]
