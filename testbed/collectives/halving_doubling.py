"""Recursive halving, then doubling, between servers."""

from testbed.collectives.messages import Lanes, part_bytes_of


def all_reduce(lanes: Lanes, total_bytes: int) -> None:
    """Servers beyond a power of two hand their bytes to a partner first."""
    servers = len(lanes.servers)
    core = 1 << (servers.bit_length() - 1)
    distances = [core >> level for level in range(1, core.bit_length())]
    lane_bytes = part_bytes_of(total_bytes, lanes.count)
    whole = lane_bytes, lane_bytes, 0
    for lane in range(lanes.count):
        ready = [
            lanes.within(lane, server, whole, (), lanes.hops(server)) for server in range(servers)
        ]
        for extra in range(core, servers):
            ready[extra - core] += lanes.between(lane, extra, extra - core, whole, ready[extra])
        for distance in distances + distances[::-1]:
            size_bytes = part_bytes_of(lane_bytes * distance, core)
            sizes = size_bytes, size_bytes, 0
            # An exchange waits for both ends, or an early sender would collide with the last step.
            sent = [
                lanes.between(lane, s, s ^ distance, sizes, ready[s] + ready[s ^ distance])
                for s in range(core)
            ]
            ready[:core] = [sent[server] + sent[server ^ distance] for server in range(core)]
        for extra in range(core, servers):
            ready[extra] = lanes.between(lane, extra - core, extra, whole, ready[extra - core])
        for server in range(servers):
            lanes.within(lane, server, whole, ready[server], lanes.hops(server))
