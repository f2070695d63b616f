import shutil

import pytest

from traces.bundled import trace_path


@pytest.fixture
def input_folder(tmp_path, monkeypatch):
    """Writes text files and a trace into a folder from which modules can be imported."""

    def make(name, files, trace_name):
        folder = tmp_path / name
        for file, text in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text)
        shutil.copy(trace_path("ddp"), folder / trace_name)
        monkeypatch.syspath_prepend(folder)
        return folder

    return make


@pytest.fixture
def two_jobs():
    """A scenario that takes a few hundredths of a second."""

    def make(*names, **keys):
        job = {"placement": "spread", "periodic": {"compute_ms": 0.1, "size_mb": 1}, "jitter": 0.1}
        jobs = [{**job, "name": name} for name in names or "ab"]
        topology = {"kind": "dumbbell", "hosts_per_side": len(jobs)}
        return {"iterations": 4, "topology": topology, "jobs": jobs, **keys}

    return make
