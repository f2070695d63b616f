"""A port that several priority classes use. Each has its own row, and the highest goes first."""

from testbed.jit.compiler import compiled
from testbed.model.fluid.tables import FluidPort
from testbed.model.tables import World


@compiled
def class_capacity(w: World, fluid: FluidPort, capacity: float, demand: float) -> float:
    """Under weights, the lower classes are taken to want what they wanted in the last tick."""
    fluid.demand, ports = demand, w.fluid.real_ports
    for higher in range(fluid.level):
        capacity -= w.fluid_ports[fluid.port + higher * ports].output
    capacity = max(0.0, capacity)
    per_weight, contenders = 0.0, w.fluid.classes
    while w.run.is_weighted:
        spare, weights, wanting = capacity, fluid.weight, 0
        for lower in range(fluid.level + 1, w.fluid.classes):
            other = w.fluid_ports[fluid.port + lower * ports]
            if other.demand > per_weight * other.weight:
                weights, wanting = weights + other.weight, wanting + 1
            else:
                spare -= other.demand
        per_weight = spare / weights
        if wanting == contenders:
            return per_weight * fluid.weight
        contenders = wanting
    return capacity
