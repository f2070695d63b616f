"""What single packets add to the signals that controllers read.

Fluid is smooth, but a controller steered by tenths of a percent, as HPCC is, divides a link by
these effects. Their forms follow from the mechanisms named below. The sizes in `PacketEffects` are
fitted to packets by benchmarks/fit_packet_effects.py.
"""

import math

from testbed.jit.compiler import inlined
from testbed.model.fluid.tables import PacketEffects, Stream
from testbed.model.randomness import uniform

UNIFORM_WIDTH = math.sqrt(12)  # of a uniform variable whose standard deviation is 1
ROUNDING = 1e-9


@inlined
def draw(stream: Stream) -> float:
    """From 0 to 1, for what depends on the phases of packets."""
    stream.phase_draws += 1
    return uniform(stream.phase_key, stream.phase_draws)


@inlined
def noise(stream: Stream) -> float:
    """With mean 0 and standard deviation 1."""
    return UNIFORM_WIDTH * (draw(stream) - 0.5)


@inlined
def wait_variance(busy: float) -> float:
    """Of the wait for the packet under way, in packets, on a link that is so often busy."""
    return busy / 3 - busy * busy / 4


@inlined
def bunching(busy: float, flows: int) -> float:
    """How much longer that wait is among several paced flows, whose packets can come together.

    It runs from 1 for one flow, through a random queue's 1 / (1 - busy), to the square root of
    the flows on a full link.
    """
    return 1 / (1 - busy * (1 - 1 / math.sqrt(max(1, flows))))


@inlined
def queued_packets(
    effects: PacketEffects, stream: Stream, others: float, others_squared: float, packets: float
) -> float:
    """The queue that a stream's packets report at a port with no standing queue.

    A packet leaves one behind if it waited for one flow and a second came meanwhile. Whether they
    do depends on the flows' phases, which drift a little with each of its `packets`. The other
    flows' shares of the port add up to `others`, and their squares to `others_squared`.
    """
    crowding = others**2 - others_squared
    if crowding <= ROUNDING:
        return 0.0
    renewed = packets / (packets + effects.drift_packets)
    stream.phase_luck += (
        math.sqrt(renewed * (2 - renewed)) * noise(stream) - renewed * stream.phase_luck
    )
    many = min(
        1.0, crowding / max(ROUNDING, others**2)
    )  # 0 for one other flow, and 1 for very many
    mean = crowding * (effects.queue_packets + effects.queue_growth * many**8)
    return max(0.0, mean + effects.queue_noise * math.sqrt(crowding) * stream.phase_luck)


@inlined
def idle_overlap(effects: PacketEffects, share: float, idle: float) -> float:
    """The part of a busier hop's idle time that remains when each packet reports its busiest hop.

    Between two packets of a flow with a large `share`, a link is either full or in a dip. The flow
    sees room only when both hops dip at once, and the other hop is `idle` for so much of the time.
    """
    depth_squared = (effects.dip_depth * share + effects.dip_root_depth * math.sqrt(share)) ** 2
    idle_squared, alone_squared = idle * idle, (1 - share) ** 2
    if idle_squared >= alone_squared:
        return 1.0
    return math.sqrt(
        idle_squared
        * (alone_squared + depth_squared)
        / (alone_squared * (idle_squared + depth_squared))
    )
