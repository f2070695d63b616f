import shutil
from pathlib import Path

import pytest

from ccalgos.batch_trial import Listening, listening_of
from ccalgos.registry import load_controller

EXAMPLES = Path(__file__).parents[2] / "examples/controllers"
HEAD = "class State:\n    rtt_us: float\n\ndef on_feedback(flow, state, params, feedback):\n"
STEP = "    flow.rate_gbps *= 0.999 if feedback.rtt_us > 20 else 1.001\n"
BY_BYTES = "    for _ in range(feedback.acked_bytes // 4096):\n    " + STEP
SMOOTHED = "    state.rtt_us += (feedback.rtt_us - state.rtt_us) / 8\n"


@pytest.mark.parametrize(
    ("name", "level"),
    [("dcqcn", Listening.SIGNALS), ("timely", Listening.EACH_ROUND), ("hpcc", Listening.EACH_TICK)],
)
def test_a_users_copy_is_called_as_seldom_as_the_built_in(tmp_path, name, level):
    builtin = load_controller(name)
    copy = shutil.copy(builtin.source_path, tmp_path / "mine.py")
    assert listening_of(builtin) is listening_of(load_controller(str(copy))) is level


@pytest.mark.parametrize(
    ("body", "level"),
    [
        (STEP, Listening.EACH_ACK),
        (BY_BYTES, Listening.EACH_TICK),
        (SMOOTHED, Listening.EACH_ACK),  # only its state shows it
        ("    flow.rate_gbps = 1 / state.rtt_us\n", Listening.EACH_ACK),  # it fails
        ("    pass\n", Listening.EACH_TICK),  # it may react to what the trial lacks
    ],
)
def test_a_file_that_counts_calls_hears_each_ack(tmp_path, body, level):
    (tmp_path / "mine.py").write_text(HEAD + body)
    assert listening_of(load_controller(str(tmp_path / "mine.py"))) is level


def test_the_examples():
    levels = {path.stem: listening_of(load_controller(str(path))) for path in EXAMPLES.glob("*.py")}
    assert levels == {"delay_rate": Listening.EACH_ROUND, "ecn_window": Listening.EACH_ACK}
