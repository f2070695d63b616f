"""What a remedy for contention may measure, change and report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import pandas as pd

from ccalgos.registry import Controller
from testbed.plan.traffic import Tenant
from testbed.simulation.driver import Driver
from testbed.simulation.setup import Outcome, Setup


@dataclass(frozen=True)
class JobsAlone:
    """What is known of a run's jobs before they run together. The keys are their names."""

    mean_iteration_s: Mapping[str, float]
    profiled: Mapping[str, Outcome] = field(default_factory=dict)  # of `Remedy.profiling_run`


class Remedy:
    """One remedy in one run. Override only what it needs.

    An instance is pickled to the process that simulates, so it keeps no more than plain data.
    """

    suffix: ClassVar[str | None] = None  # asks for it, as in --cc dcqcn+SUFFIX
    title: ClassVar[str]  # in progress messages
    about: ClassVar[str]  # in `testbed list`

    def __init__(self, setup: Setup, alone: JobsAlone) -> None:
        """Decide what to do in this run."""

    @classmethod
    def applies_to(cls, setup: Setup) -> bool:
        return cls.suffix is not None and setup.arm.remedy == cls.suffix

    @classmethod
    def check_controller(cls, controller: Controller) -> None:
        """Raise if the suffix cannot follow this controller."""

    @classmethod
    def profiling_run(cls, lone: Setup) -> Setup | None:
        """A further run of one job alone, if the remedy needs to know more than its times."""
        return None

    def adjusted(self, tenant: Tenant) -> Tenant:
        """A job as the model is to run it."""
        return tenant

    def attach(self, driver: Driver) -> None:
        """Ask to be called during the run."""

    def tables(self, setup: Setup, outcome: Outcome) -> dict[str, pd.DataFrame]:
        """What it adds to the results."""
        return {}
