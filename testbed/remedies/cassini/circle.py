"""Jobs' periodic demands wrapped round one circle, and the rotations that fit them best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float64]

ANGLES_PER_ITERATION = 120
MAX_ANGLES = 1440
MAX_LAPS = 4  # of the slowest job; the true common multiple of measured times is vast
SWEEPS = 6
TIE = 1e-4  # in score


@dataclass(frozen=True)
class Circle:
    """Job j repeats `repeats[j]` times in `length_s`."""

    length_s: float
    repeats: tuple[int, ...]

    @property
    def periods_s(self) -> Floats:
        return self.length_s / np.array(self.repeats, float)

    @property
    def angles(self) -> int:
        return min(MAX_ANGLES, ANGLES_PER_ITERATION * max(self.repeats))

    def wrap(self, job: int, iteration_s: float, load: Floats, shift_s: float = 0) -> Floats:
        """A load (links by equal parts of an iteration) as links by angles.

        The job idles for what its period has beyond `iteration_s`.
        """
        parts, step_s = load.shape[1], self.length_s / self.angles
        laps, into_s = np.divmod(np.arange(self.angles + 1) * step_s - shift_s, self.periods_s[job])
        position = np.minimum(into_s / iteration_s, 1) * parts
        part = np.minimum(position.astype(int), parts - 1)
        through = np.cumsum(load, axis=1)
        sent = laps * through[:, -1:] + through[:, part] - load[:, part] * (part + 1 - position)
        return np.diff(sent, axis=1) * (iteration_s / parts / step_s)


def circles(least_periods_s: Floats) -> list[Circle]:
    """Ways to round the periods up to parts of one short circle, those that add least first."""
    laps_s = least_periods_s.max() * np.arange(1, MAX_LAPS + 1)[:, None]
    lengths_s = np.ceil(laps_s / least_periods_s - 1e-9) * least_periods_s
    found = {}
    for length_s in np.unique(lengths_s):
        repeats = np.floor(length_s / least_periods_s + 1e-9).astype(int)
        repeats //= np.gcd.reduce(repeats)
        found[tuple(repeats.tolist())] = float((repeats * least_periods_s).max())
    made = [Circle(length_s, repeats) for repeats, length_s in found.items()]
    return sorted(made, key=lambda circle: (circle.periods_s / least_periods_s).mean())


def excess(total_load: Floats) -> Floats:
    return np.maximum(0, total_load - 1)


def best_shifts_s(loads: Sequence[Floats], periods_s: Floats, length_s: float) -> Floats:
    """The delay of each job's wrapped load that leaves least excess on its links.

    Jobs are packed one by one, then each in turn moves to the middle of its best range. For two
    jobs that is the optimum; for more it is a local one.
    """
    angles = loads[0].shape[1]
    turns = np.zeros(len(loads), int)
    order = np.argsort([-load.sum() for load in loads], kind="stable")
    placed = {order[0]: loads[order[0]]}
    for sweep in range(SWEEPS if len(loads) > 2 else 2):
        for job in order[1:] if sweep < 2 else order:
            others = np.sum([load for other, load in placed.items() if other != job], axis=0)
            choices = math.ceil(angles * periods_s[job] / length_s - 1e-9)
            windows = sliding_window_view(np.tile(others, 2), angles, axis=1)[:, :choices]
            costs = excess(windows + loads[job][:, None]).mean(axis=(0, 2))
            turns[job] = _middle_of_best(costs) if sweep else _first_of_best(costs)
            placed[job] = np.roll(loads[job], turns[job], axis=1)
    return turns * length_s / angles


def _first_of_best(costs: Floats) -> int:
    """Right behind another job, which leaves the most room for those still to come."""
    best = costs <= costs.min() + TIE
    return int(np.argmax(best & ~np.roll(best, 1)))


def _middle_of_best(costs: Floats) -> int:
    """As far from the other jobs as can be, so that jitter does least harm."""
    worse = np.flatnonzero(costs > costs.min() + TIE)
    if not len(worse):
        return 0
    widths = np.diff(worse, append=worse[0] + len(costs))
    return int(worse[widths.argmax()] + widths.max() // 2) % len(costs)


def link_score(iterations_s: Sequence[float], loads: Sequence[Floats]) -> float:
    """1 less the mean excess demand at the best rotations.

    A load is one job's share of the link's rate in each equal part of its iteration.
    """
    circle = circles(np.array(iterations_s, float))[0]
    periods_s = circle.periods_s
    # Here the period stands for the iteration time, so the load stretches with it.
    wrapped = [circle.wrap(job, periods_s[job], load[None]) for job, load in enumerate(loads)]
    turns = best_shifts_s(wrapped, periods_s, circle.length_s) * circle.angles / circle.length_s
    turned = [np.roll(load, round(turn)) for load, turn in zip(wrapped, turns, strict=True)]
    return float(1 - excess(np.sum(turned, axis=0)).mean())
