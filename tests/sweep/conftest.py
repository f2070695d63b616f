import pytest

SCENARIO = """
iterations = 4
topology = { kind = "dumbbell" }
[[jobs]]
name = "=job"
copies = 2
placement = "spread"
periodic = { compute_ms = 0.1, size_mb = 1 }
jitter = 0.1
"""

# It kills the process that simulates it, but not the one that checks the grid.
FATAL_CONTROLLER = """
import multiprocessing, os
from ccalgos.parameters import Parameters
class Params(Parameters):
    def model_post_init(self, context):
        if multiprocessing.parent_process():
            os.kill(os.getpid(), 9)
def on_feedback(flow, state, params, feedback):
    pass
"""


@pytest.fixture(autouse=True)
def scenario_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.toml").write_text(SCENARIO)
    (tmp_path / "fatal.py").write_text(FATAL_CONTROLLER)
