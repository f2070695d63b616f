"""Simulating a batch of runs, and what Ctrl-C leaves of it."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from testbed.experiments.runner.requests import Batch, Stages
from testbed.simulation.setup import Outcome, Setup

Label = TypeVar("Label")


def run_whole(stage: str, setups: Mapping[Label, Setup]) -> Stages[dict[Label, Outcome]]:
    """For runs that are of no use unless all of them finish."""
    if not setups:
        return {}
    answers = yield Batch(stage, setups)
    if answers.interrupted:
        raise KeyboardInterrupt
    return answers.by_label


def run_until_interrupted(
    stage: str, setups: Sequence[Setup]
) -> Stages[tuple[list[tuple[Setup, Outcome]], bool]]:
    """Gives the runs that began, and whether Ctrl-C ended the stage."""
    answers = yield Batch(stage, dict(enumerate(setups)))
    if not answers.by_label:
        raise KeyboardInterrupt
    ran = [(setups[index], outcome) for index, outcome in answers.by_label.items()]
    return ran, answers.interrupted or not all(outcome.totals["finished"] for _, outcome in ran)
