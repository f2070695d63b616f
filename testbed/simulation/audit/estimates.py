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
    fluid_bytes: NDArray[np.int64],
    lifetimes_ps: NDArray[np.float64],
    weights: NDArray[np.float64],
) -> Estimate | None:
    """For the jobs' mean with these `weights`; None if the samples hold too little of those jobs.

    Each of their bytes is as likely to be sampled, so the lag for each sampled byte scales up to
    the whole run. All of a job's lag counts, although compute can hide some of it.
    """
    counted = weights > 0
    own = [sample for sample in samples if sample.delivered_bytes[counted].any()]
    if len(own) < 2:
        return None
    per_ps = weights / weights.sum() / lifetimes_ps
    lags = np.array([sample.lag_ps @ per_ps for sample in own])
    shares = np.array([each.delivered_bytes @ counted for each in own]) / (fluid_bytes @ counted)
    excess = lags.sum() / shares.sum()  # as a share of fast-forward's time
    interval = mean_interval((lags - excess * shares) / shares.mean())
    return Estimate(float(excess / max(0.01, 1 - excess)), interval)


def combined(estimates: Sequence[Estimate], shares: Sequence[float]) -> Estimate:
    """For a mean of which each makes up its share."""
    errors, intervals = np.array(estimates).T
    return Estimate(float(errors @ shares), float(np.linalg.norm(intervals * shares)))
