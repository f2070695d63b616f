"""The last few ticks of what each stream got through the fabric, to be read after a delay."""

from testbed.jit.compiler import inlined
from testbed.model.fluid.tables import Departure, Stream
from testbed.model.tables import QueuePair, World


@inlined
def departure_row(w: World, qp: QueuePair, number: int) -> int:
    kept = w.fluid.departures_kept
    return qp.stream * kept + (number & (kept - 1))


@inlined
def between(start: float, end: float, share: float) -> float:
    return start + share * (end - start)


@inlined
def position_at(departure: Departure, time_ps: float) -> float:
    if time_ps >= departure.end_ps:
        return departure.end
    share = max(0.0, time_ps - departure.start_ps) / (departure.end_ps - departure.start_ps)
    return between(departure.start, departure.end, share)


@inlined
def departed_by(w: World, stream: Stream, qp: QueuePair, time_ps: float) -> float:
    """For a time whose ACKs have not been heard yet."""
    for number in range(stream.departures_heard, stream.departures):
        departure = w.departures[departure_row(w, qp, number)]
        if time_ps < departure.end_ps:
            return position_at(departure, time_ps)
    return stream.departed


@inlined
def departure_ps(w: World, stream: Stream, qp: QueuePair, position: float) -> float:
    """When a position left the fabric; 0 if that is a round trip ago."""
    for number in range(stream.departures_heard, stream.departures):
        departure = w.departures[departure_row(w, qp, number)]
        if position <= departure.end:
            share = max(0.0, position - departure.start) / (departure.end - departure.start)
            return between(departure.start_ps, departure.end_ps, share)
    return 0.0
