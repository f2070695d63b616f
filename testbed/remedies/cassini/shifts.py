"""From each job's profile to the grid on which it starts its iterations."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from testbed.plan.traffic import LEAST_SLACK
from testbed.remedies.cassini.circle import Circle, Floats, best_shifts_s, circles, excess

SLOT_TOLERANCE = 0.05  # CASSINI realigns a worker that drifts by this share of an iteration
MISSED_SLOTS = 1e-4  # the share that jitter alone may cause
# Overlap costs more than the excess demand, since controllers back off too far and recover slowly.
USUAL_OVERLAP_COST, WORST_OVERLAP_COST = 2, 4
STEERING_LINKS = 8  # of those that the same jobs share, the busiest decide the rotations
WIDENINGS = 12
TRIED_PHASES = 8


@dataclass(frozen=True)
class Slot:
    """When CASSINI lets a job start its iterations."""

    period_s: float
    offset_s: float


@dataclass(frozen=True)
class DemandProfile:
    """A job alone, without stragglers."""

    name: str
    start_s: float
    durations_s: Floats
    loads: dict[int, Floats]  # by port: the share of its rate in each equal part of an iteration

    @property
    def iteration_s(self) -> float:
        return float(self.durations_s.mean())

    @property
    def guard_s(self) -> float:
        """The gap after its turn on a link. On a full link, one overlap would start the next."""
        return LEAST_SLACK * self.iteration_s + 3 * float(self.durations_s.std())

    @property
    def least_period_s(self) -> float:
        """Lateness is a random walk that the slack pulls back; it must stay within tolerance."""
        spread = float(self.durations_s.std()) / self.iteration_s
        slack = min(3 * spread, spread**2 * -np.log(MISSED_SLOTS) / (2 * SLOT_TOLERANCE))
        return self.iteration_s * (1 + max(LEAST_SLACK, slack))


def shared_ports(profiles: Sequence[DemandProfile]) -> dict[int, tuple[int, ...]]:
    """The positions of the jobs on each port that has several."""
    users: dict[int, list[int]] = defaultdict(list)
    for job, profile in enumerate(profiles):
        for port in profile.loads:
            users[port].append(job)
    return {port: tuple(jobs) for port, jobs in sorted(users.items()) if len(jobs) > 1}


def _contended_ports(profiles: Sequence[DemandProfile]) -> dict[tuple[int, ...], list[int]]:
    """By the jobs that share them, the ports that those can overload; the busiest first."""
    users, groups = shared_ports(profiles), defaultdict(list)
    loads = {port: [profiles[job].loads[port] for job in jobs] for port, jobs in users.items()}
    for port in sorted(users, key=lambda port: -np.sum(loads[port])):
        if np.max(loads[port], axis=1).sum() > 1:
            groups[users[port]].append(port)
    return groups


def choose_slots(profiles: Sequence[DemandProfile]) -> dict[str, Slot]:
    """Jobs that contend with none, or that a grid would slow more than contention, get no slot."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to load, and few runs need it

    joined = DisjointSet(range(len(profiles)))
    for jobs in _contended_ports(profiles):
        for job in jobs:
            joined.merge(jobs[0], job)
    slots: dict[str, Slot] = {}
    for jobs in joined.subsets():
        if len(jobs) > 1:
            slots |= _Component([profiles[job] for job in sorted(jobs)]).slots()
    return slots


class _Component:
    """A connected part of the graph of jobs and links."""

    def __init__(self, profiles: Sequence[DemandProfile]) -> None:
        self._profiles = profiles
        self._iterations_s = np.array([profile.iteration_s for profile in profiles])
        self._least_s = np.array([profile.least_period_s for profile in profiles])
        # Links that the same jobs share are one vertex, or each pair of them would form a cycle.
        self._loads = {
            jobs: [np.array([profiles[j].loads[p] for p in ports[:STEERING_LINKS]]) for j in jobs]
            for jobs, ports in _contended_ports(profiles).items()
        }

    def slots(self) -> dict[str, Slot]:
        candidates = circles(self._least_s)
        best, least_slowdown = None, self._slowdown_unshifted(candidates[0])
        for circle in candidates:
            for _ in range(WIDENINGS):
                circle = Circle(max(circle.length_s, self._busy_s(circle)), circle.repeats)
                slowdown = float((circle.periods_s / self._iterations_s).mean())
                if slowdown >= least_slowdown:
                    break
                shifts_s = self._shifts_s(circle)
                _, worst_s = self._delays_s(circle, shifts_s)
                overrun = ((self._least_s + WORST_OVERLAP_COST * worst_s) / circle.periods_s).max()
                if overrun <= 1 + LEAST_SLACK / 2:
                    best, least_slowdown = (circle.periods_s, shifts_s), slowdown
                    break
                # A longer period also leaves less overlap, so go only part of the way.
                widening = 1 + max(LEAST_SLACK, (overrun - 1) / WORST_OVERLAP_COST)
                circle = Circle(circle.length_s * widening, circle.repeats)
        return self._anchored(*best) if best else {}

    def _busy_s(self, circle: Circle) -> float:
        """How long the busiest link needs for one turn of the circle, with gaps for jitter."""
        needs_s = []
        for jobs, loads in self._loads.items():
            turns_s = [
                self._iterations_s[job] * load.mean(axis=1)
                + self._profiles[job].guard_s * load.max(axis=1)
                for job, load in zip(jobs, loads, strict=True)
            ]
            needs_s.append((np.take(circle.repeats, jobs) @ turns_s).max())
        return float(max(needs_s))

    def _wrapped(self, circle: Circle, jobs: tuple[int, ...], shifts_s: Floats) -> list[Floats]:
        return [
            circle.wrap(job, self._iterations_s[job], load, shifts_s[job])
            for job, load in zip(jobs, self._loads[jobs], strict=True)
        ]

    def _breadth_first(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Each link that brings new jobs, with the job from which it is reached."""
        first = next(iter(self._loads))[0]
        reached, queue = {first}, deque([first])
        while queue:
            job = queue.popleft()
            for jobs in self._loads:
                if job in jobs and not reached.issuperset(jobs):
                    yield job, jobs
                    queue.extend(other for other in jobs if other not in reached)
                    reached.update(jobs)

    def _shifts_s(self, circle: Circle) -> Floats:
        unshifted_s, periods_s = np.zeros(len(self._profiles)), circle.periods_s
        shifts_s: dict[int, float] = {}
        for known, jobs in self._breadth_first():
            loads = self._wrapped(circle, jobs, unshifted_s)
            on_link_s = best_shifts_s(loads, periods_s[list(jobs)], circle.length_s)
            lead_s = shifts_s.get(known, 0) - on_link_s[jobs.index(known)]
            for job, shift_s in zip(jobs, on_link_s, strict=True):
                shifts_s.setdefault(job, (lead_s + shift_s) % periods_s[job])
        return np.array([shifts_s[job] for job in sorted(shifts_s)])

    def _delays_s(self, circle: Circle, shifts_s: Floats) -> tuple[Floats, Floats]:
        """Per job, the time that excess demand adds to its mean and to its worst iteration."""
        mean_s, worst_s = np.zeros((2, len(self._profiles)))
        step_s = circle.length_s / circle.angles
        times_s = (np.arange(circle.angles) + 0.5) * step_s
        for jobs in self._loads:
            loads = self._wrapped(circle, jobs, shifts_s)
            over = excess(np.sum(loads, axis=0))
            for job, load in zip(jobs, loads, strict=True):
                laps = (times_s - shifts_s[job]) // circle.periods_s[job] % circle.repeats[job]
                lost_s = np.bincount(laps.astype(int), (over * (load > 1e-6)).max(axis=0)) * step_s
                mean_s[job] = max(mean_s[job], lost_s.sum() / circle.repeats[job])
                worst_s[job] = max(worst_s[job], lost_s.max())
        return mean_s, worst_s

    def _slowdown_unshifted(self, circle: Circle) -> float:
        """What a grid has to beat: the worst of starting together and of a few other phases."""
        phases = np.random.default_rng(0).random((TRIED_PHASES, len(self._profiles)))
        phases[0] = 0
        delays_s = [self._delays_s(circle, phase * circle.periods_s)[0] for phase in phases]
        return 1 + USUAL_OVERLAP_COST * float((delays_s / self._iterations_s).mean(axis=1).max())

    def _anchored(self, periods_s: Floats, shifts_s: Floats) -> dict[str, Slot]:
        """Only differences of shifts matter, so turn the whole to make the first waits short."""
        starts_s = np.array([profile.start_s for profile in self._profiles])
        offsets_s = (shifts_s + (starts_s - shifts_s)[:, None]) % periods_s
        first_waits = ((offsets_s - starts_s) / periods_s + SLOT_TOLERANCE) % 1
        chosen_s = offsets_s[first_waits.max(axis=1).argmin()]
        return {
            profile.name: Slot(float(period_s), float(offset_s))
            for profile, period_s, offset_s in zip(self._profiles, periods_s, chosen_s, strict=True)
        }
