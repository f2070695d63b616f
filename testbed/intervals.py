"""Confidence intervals, as half-widths. They are NaN for fewer than two samples."""

import math

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95


def mean_interval(samples: ArrayLike) -> float:
    """Student's, for the mean."""
    values = np.asarray(samples, float)
    if len(values) < 2:
        return math.nan
    from scipy.special import stdtrit

    spread = values.std(ddof=1) / math.sqrt(len(values))
    return float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2) * spread)


def jackknife_interval(left_out: ArrayLike) -> float:
    """For any statistic, from its values with each sample left out in turn.

    For a mean it equals `mean_interval`.
    """
    values = np.asarray(left_out, float)
    return mean_interval(values * (len(values) - 1))


def error_text(error: float, interval: float) -> str:
    """Of a relative error, whose interval may be unknown."""
    return f"{error:+.1%}" + f" ± {interval:.1%}" * (not np.isnan(interval))
