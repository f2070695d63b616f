"""CASSINI in a run: each job starts its iterations on the grid that the profiles give it."""

from dataclasses import replace

import pandas as pd

from testbed.plan.traffic import Tenant
from testbed.remedies.cassini.profiles import profiling_run, read_profiles, score_table, shift_table
from testbed.remedies.cassini.shifts import SLOT_TOLERANCE, choose_slots
from testbed.remedies.interface import JobsAlone, Remedy
from testbed.simulation.setup import Outcome, Setup
from testbed.units import PS_PER_S


class Cassini(Remedy):
    suffix = "cassini"
    title = "CASSINI"
    about = "CASSINI's time shifts: jobs start their iterations in turns"

    def __init__(self, setup: Setup, alone: JobsAlone) -> None:
        self._profiles = read_profiles(alone.profiled)
        self._slots = choose_slots(self._profiles)

    @classmethod
    def profiling_run(cls, lone: Setup) -> Setup:
        return profiling_run(lone)

    def adjusted(self, tenant: Tenant) -> Tenant:
        if not (slot := self._slots.get(tenant.name)):
            return tenant
        period_ps = max(1, round(slot.period_s * PS_PER_S))
        grid = {
            "slot_ps": period_ps,
            "slot_offset_ps": round(slot.offset_s * PS_PER_S),
            "slot_tolerance_ps": round(SLOT_TOLERANCE * period_ps),
        }
        return replace(tenant, row={**tenant.row, **grid})

    def tables(self, setup: Setup, outcome: Outcome) -> dict[str, pd.DataFrame]:
        return {
            "compatibility": score_table(self._profiles, setup.fabric),
            "shifts": shift_table(self._profiles, self._slots, outcome.tables["iterations"]),
        }
