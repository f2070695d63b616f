"""Fixed unequal shares: a constant for each job, where MLCC would use its F."""

from dataclasses import replace

import numpy as np

from ccalgos.registry import Controller
from testbed.errors import ScenarioError
from testbed.plan.traffic import Tenant
from testbed.remedies.interface import JobsAlone, Remedy
from testbed.simulation.setup import Setup

HIGHEST_SHARE, LOWEST_SHARE = 2.0, 0.25  # the range of MLCC's own F


class FixedShares(Remedy):
    suffix = "shares"
    title = "fixed shares"
    about = "fixed unequal shares: each job keeps one aggressiveness"

    def __init__(self, setup: Setup, alone: JobsAlone) -> None:
        jobs = setup.measured_jobs
        ladder = np.geomspace(HIGHEST_SHARE, LOWEST_SHARE, len(jobs)).tolist()
        self._shares = {
            job.name: job.spec.share or step for job, step in zip(jobs, ladder, strict=True)
        }

    @classmethod
    def check_controller(cls, controller: Controller) -> None:
        if controller.mlcc_variant:
            raise ScenarioError(
                f"{controller.name}+{cls.suffix}: MLCC and fixed shares both set the aggressiveness"
            )
        replace(controller, mlcc_variant="mlcc").mlcc_params()  # it must be steerable

    def adjusted(self, tenant: Tenant) -> Tenant:
        return replace(tenant, fixed_gain=self._shares.get(tenant.name, 1.0))
