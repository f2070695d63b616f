"""Find the iterations in a series of bursts.

Training sends the same bytes in every iteration, and is silent longest between iterations. Gaps
alone mislead, as one stall can outlast them all, so the gaps must also recur a fixed number of
bytes apart.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

TRIED_GAPS = 12
BYTES_TOLERANCE = 0.02


def iteration_starts(gaps_ns: Sequence[int], sizes_bytes: Sequence[int]) -> list[int]:
    """The bursts that start iterations, then where the last one ends; empty if nothing repeats.

    `gaps_ns` is the silence before each burst.
    """
    sent_bytes = [0, *accumulate(sizes_bytes)]
    # The silences around the capture have no known length, so they suit any boundary.
    silences_ns = [max(gaps_ns), *gaps_ns[1:], max(gaps_ns)]
    anchors = heapq.nlargest(TRIED_GAPS, range(len(gaps_ns)), key=silences_ns.__getitem__)
    scored = []
    for anchor in anchors:
        for later in islice(_ever_longer(silences_ns, anchor), TRIED_GAPS):
            period_bytes = sent_bytes[later] - sent_bytes[anchor]
            before = list(_recurrences(anchor, -period_bytes, sent_bytes, silences_ns))
            after = _recurrences(anchor, period_bytes, sent_bytes, silences_ns)
            starts = [*reversed(before), anchor, *after]
            covered_bytes = sent_bytes[starts[-1]] - sent_bytes[starts[0]]
            if len(starts) > 2 and 2 * covered_bytes >= sent_bytes[-1]:
                inner_ns = sorted(gaps_ns[start] for start in starts if 0 < start < len(gaps_ns))
                scored.append((inner_ns[len(inner_ns) // 4], starts))
    if not scored:
        return []
    # A multiple of the true period has boundaries as silent as the period's. A fraction has not.
    longest_ns = max(gap_ns for gap_ns, _ in scored)
    close = [(len(starts), gap_ns, starts) for gap_ns, starts in scored if 2 * gap_ns >= longest_ns]
    return max(close)[2]


def _ever_longer(silences_ns: Sequence[int], anchor: int) -> Iterator[int]:
    """The later silences that are longer than all between them and the anchor."""
    longest_ns = 0
    for later in range(anchor + 1, len(silences_ns)):
        if silences_ns[later] > longest_ns:
            longest_ns = silences_ns[later]
            yield later


def _recurrences(
    start: int, period_bytes: int, sent_bytes: Sequence[int], silences_ns: Sequence[int]
) -> Iterator[int]:
    slack_bytes = BYTES_TOLERANCE * abs(period_bytes)
    while True:
        expected_bytes = sent_bytes[start] + period_bytes
        near = range(
            bisect_left(sent_bytes, expected_bytes - slack_bytes),
            bisect_right(sent_bytes, expected_bytes + slack_bytes),
        )
        if not near:
            return
        start = max(near, key=silences_ns.__getitem__)
        yield start
