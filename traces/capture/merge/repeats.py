"""The time of a pass, for the repeats of `repeat_until` that ran none."""

from statistics import median

from traces.capture.merge.rank_file import Ranks
from traces.capture.records.entries import Repeat

BORROWED_NOTE = "A rank never fitted a pass into its overlap; it takes the others' time."
NO_PASS_NOTE = (
    "No rank fitted a pass into its overlap, so none is replayed; give `repeat_until` a `pass_s`."
)


def time_empty_repeats(ranks: Ranks) -> list[str]:
    """A repeat that ran no pass must still be able to run some on a slower network."""
    typical_ns = {}
    for rank, file in ranks.items():
        timed_ns = [repeat.duration_ns for repeat in file.entries_of(Repeat) if repeat.duration_ns]
        if timed_ns:
            typical_ns[rank] = round(median(timed_ns))
    others_ns = round(median(typical_ns.values())) if typical_ns else 0
    notes = []
    for rank, file in ranks.items():
        for repeat in file.entries_of(Repeat):
            own_ns = repeat.duration_ns or typical_ns.get(rank) or repeat.expected_ns
            repeat.duration_ns = own_ns or others_ns or 1
            if own_ns or repeat.max_passes == 0:
                continue
            notes.append(BORROWED_NOTE if others_ns else NO_PASS_NOTE)
            if not others_ns:
                repeat.max_passes = 0
    return notes
