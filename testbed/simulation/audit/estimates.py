"""From samples to fast-forward's error in iteration time, with its confidence interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.intervals import mean_interval
from testbed.simulation.audit.samples import Sample


class Estimate(NamedTuple):
    error: float  # fast-forward's time over the packets', less 1
    interval: float  # half its width


def estimate(
    samples: Sequence[Sample],
    fluid_bytes: int,
    lifetimes_ps: NDArray[np.float64],
    weights: NDArray[np.float64],
) -> Estimate:
    """For the jobs' mean with these `weights`.

    Every byte is as likely to be sampled, so the lag for each sampled byte scales up to the whole
    run. All of a job's lag counts, although compute can hide some of it.
    """
    per_ps = weights / weights.sum() / lifetimes_ps
    lags = np.array([sample.lag_ps @ per_ps for sample in samples])
    shares = np.array([sample.delivered_bytes / fluid_bytes for sample in samples])
    excess = lags.sum() / shares.sum()  # as a share of fast-forward's time
    interval = mean_interval((lags - excess * shares) / shares.mean())
    return Estimate(float(excess / max(0.01, 1 - excess)), interval)
