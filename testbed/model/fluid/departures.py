"""The last few ticks of what each stream got through the fabric, to be read after a delay."""

from testbed.jit.compiler import inlined
from testbed.model.fluid.tables import Departure, Stream
from testbed.model.tables import World


@inlined
def departure_of(w: World, stream: Stream, number: int) -> Departure:
    return w.departures[stream.first_departure + (number & (w.fluid.departures_kept - 1))]


@inlined
def hazard_of(w: World, departure: Departure) -> float:
    """At least that of all the packets that start in it."""
    return departure.mark_hazard * (
        (departure.end - departure.start) * w.fluid.packets_per_byte + 1
    )


@inlined
def forget_departure(w: World, stream: Stream) -> None:
    """The oldest."""
    stream.unheard_hazard -= hazard_of(w, departure_of(w, stream, stream.departures_heard))
    stream.departures_heard += 1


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
def departed_by(w: World, stream: Stream, time_ps: float) -> float:
    """For a time whose ACKs have not been heard yet."""
    for number in range(stream.departures_heard, stream.departures):
        departure = departure_of(w, stream, number)
        if time_ps < departure.end_ps:
            return position_at(departure, time_ps)
    return stream.departed


@inlined
def departure_ps(w: World, stream: Stream, position: float) -> float:
    """When a position left the fabric; 0 if that is a round trip ago."""
    for number in range(stream.departures_heard, stream.departures):
        departure = departure_of(w, stream, number)
        if position <= departure.end:
            share = max(0.0, position - departure.start) / (departure.end - departure.start)
            return between(departure.start_ps, departure.end_ps, share)
    return 0.0
