from pathlib import Path

import pytest

SCENARIO = """
iterations = 20
topology = { kind = "dumbbell" }
[[jobs]]
copies = 2
jitter = 0.01
periodic = { compute_ms = 1, size_mb = 20 }
"""

# Half the line rate. In a child process, it first runs the statement that fills the gap.
CONTROLLER = """
import logging, multiprocessing, os
from ccalgos.parameters import Parameters
class Params(Parameters):
    def model_post_init(self, context):
        if multiprocessing.parent_process():
            {}
def on_feedback(flow, state, params, feedback):
    flow.rate_gbps = 50
"""


@pytest.fixture(autouse=True)
def scenario_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.toml").write_text(SCENARIO)
    Path("loud.py").write_text(
        CONTROLLER.format("logging.getLogger('testbed').warning('100% odd')")
    )
    Path("fatal.py").write_text(CONTROLLER.format("os.kill(os.getpid(), 9)"))


@pytest.fixture
def stored_runs():
    return lambda folder="out": sorted(Path(folder, ".runs").glob("*.gz"))


@pytest.fixture
def csv_files():
    return lambda folder: {path.name: path.read_bytes() for path in Path(folder).glob("*.csv")}
