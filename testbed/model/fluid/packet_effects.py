"""What single packets add to the signals that controllers read.

Fluid is smooth, but a controller steered by tenths of a percent, as HPCC is, divides a link by
these effects. Their forms follow from the mechanisms named below, and their sizes are fitted.
"""

import math

from testbed.jit.compiler import inlined
from testbed.model.tables import World


@inlined
def crowding(others: float, others_squared: float) -> float:
    """A packet leaves a queue behind if it waited for one flow and a second came meanwhile.

    The arguments are the sum of the other flows' shares of the link, and of their squares.
    """
    return max(0.0, others * others - others_squared)


@inlined
def queued_packets(w: World, crowd: float, packets: float, draw: float) -> float:
    """The queue that `packets` in a row report on average at a port with no standing queue."""
    effects = w.fluid.effects
    noise = effects.queue_noise * math.sqrt(crowd) / max(1.0, packets)
    return effects.queue_packets * crowd + noise * (draw - 0.5)


@inlined
def busiest_hop_excess(w: World, share: float, load: float, other_load: float, gap: float) -> float:
    """How far the busier of two hops, judged packet by packet, exceeds the one busier on average.

    A flow with a large `share` measures over short spans, in which a link is seldom idle.
    """
    idle = math.sqrt(max(0.0, 1 - (load + other_load) / 2))
    spread = w.fluid.effects.busiest_hop_spread * share * idle
    return (spread - gap) ** 2 / (4 * spread) if spread > gap else 0.0


@inlined
def noisy_wait_ps(w: World, wait_ps: float, variance: float, draw: float) -> float:
    """Each other flow's packets come whole, so one packet finds more or less than the mean."""
    return max(0.0, wait_ps + w.fluid.effects.rtt_noise * math.sqrt(12 * variance) * (draw - 0.5))
