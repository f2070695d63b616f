"""Which of a CPU job's blocking is compute. Each test reads one iteration of jobs/blocking.py."""

import sys

import pytest

DELAY_S = 0.3
WAITS = ["ddp", "thread", "functional", "loader", "poll", "timeout", "callback", "futures"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler counters")


@pytest.fixture(scope="module")
def trace(capture_job):
    return capture_job("blocking")


@pytest.mark.parametrize(
    "number", range(4), ids=["read", "overlapped", "data loader", "after backward"]
)
def test_waiting_for_data_is_compute(trace, iteration, number):
    assert iteration(trace, 0, number).compute_s() > 0.8 * DELAY_S


@pytest.mark.parametrize("number", [4, 13], ids=["sleep", "add_compute"])
def test_a_stated_delay_counts_once(trace, iteration, number):
    assert DELAY_S <= iteration(trace, 0, number).compute_s() < 1.7 * DELAY_S


@pytest.mark.parametrize("number", range(5, 13), ids=WAITS)
def test_waiting_for_a_slower_rank_is_not(trace, iteration, number):
    slow, waiting = (iteration(trace, rank, number).compute_s() for rank in (1, 0))
    assert slow > 0.8 * DELAY_S
    assert waiting < DELAY_S / 2
