"""Sends and receives, of which NCCL also makes all-to-all, gather and scatter."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from testbed.collectives.group import Group
from testbed.collectives.messages import Gate, Message, Schedule, ServerPath, part_bytes_of
from testbed.collectives.nccl.batches import BATCH_ROUNDS, batches_of
from testbed.collectives.nccl.costs import (
    KIB,
    LL,
    SERVER_CHANNELS,
    SIMPLE,
    STEPS,
    Costs,
    time_us,
)
from testbed.collectives.nccl.one_server import turn_bytes
from testbed.collectives.nccl.tuning import GPUS, Tuner
from testbed.collectives.options import Options

NETWORK_STEP_BYTES = 128 * KIB
SHARED_STEPS = 16  # the peers in a channel's batch share one buffer of this size (`net.cc`)
LL_CHANNEL_BYTES = 16 * KIB  # the most that a channel sends with LL
MOST_RANKS_WITH_ALL_CHANNELS = 32  # in a larger group, each peer gets one channel


@lru_cache(maxsize=1)  # a job's single sends all have one group
def _costs_by_protocol(group: Group, options: Options) -> dict[str, Costs]:
    return {protocol.name: Costs(protocol, group, options) for protocol in (LL, SIMPLE)}


class _Sender:
    """Makes the messages of one operation. Most of its pairs have the same sizes and delays."""

    def __init__(self, group: Group, options: Options, is_collective: bool) -> None:
        self._group, self._options = group, options
        self._costs = _costs_by_protocol(group, options)
        is_large = is_collective and group.ranks > MOST_RANKS_WITH_ALL_CHANNELS
        self.channels = 1 if is_large else options.channels_per_nic
        self._sharers = group.most_on_a_server if is_collective else 1
        self._timings: dict[tuple[int, int, int, bool, bool], tuple[int, int, float, float]] = {}
        self._relayed_bytes: Counter[int] = Counter()  # by sender

    def _costs_of(self, payload_bytes: int) -> Costs:
        asked = self._options.protocol  # sends have no LL128
        is_small = payload_bytes <= self.channels * LL_CHANNEL_BYTES
        return self._costs[
            LL.name if (is_small if asked == "auto" else asked == LL.name) else SIMPLE.name
        ]

    def messages(
        self, src: int, dst: int, payload_bytes: int, peers: int, sharers: int, is_first: bool
    ) -> list[Message]:
        """The sender serves so many remote `peers` at once, and `sharers` use this one's buffer.

        Only first batches pay for a launch.
        """
        group = self._group
        if group.server_of[src] == group.server_of[dst]:
            return [
                _inside(
                    src, dst, payload_bytes, group, self._costs_of(payload_bytes), self._sharers
                )
            ]
        via_gpu = own_gpu = group.gpus[src]
        if self._options.pxn:
            via_gpu = group.gpu_that_reaches(dst, group.gpu_on_rail_of(dst, src))
        key = payload_bytes, peers, sharers, is_first, via_gpu != own_gpu
        if key not in self._timings:
            self._timings[key] = self._timing(*key)
        lanes, part_bytes, delay_us, buffer_bytes = self._timings[key]
        if via_gpu != own_gpu:
            self._relayed_bytes[src] += lanes * part_bytes
        fields = part_bytes, part_bytes, 0, (), None, delay_us, buffer_bytes, via_gpu
        return [Message(src, dst, lane, *fields) for lane in range(lanes)]

    def _timing(
        self, payload_bytes: int, peers: int, sharers: int, is_first: bool, is_relayed: bool
    ) -> tuple[int, int, float, float]:
        """Its lanes, and each one's bytes, delay in us and bytes in flight."""
        options, costs = self._options, self._costs_of(payload_bytes)
        lanes = options.qps_per_peer * (self.channels if payload_bytes > LL_CHANNEL_BYTES else 1)
        part_bytes = part_bytes_of(costs.protocol.sent_bytes(payload_bytes), lanes)
        step_bytes = min(NETWORK_STEP_BYTES, costs.protocol.step_bytes)
        # The CPU thread that drives the NIC starts the messages to its peers one after another.
        posting_us = GPUS[self._group.fabric.gpu].network_overhead_us * (
            options.network_hop_us is None
        )
        delay_us = costs.launch_us * is_first + costs.network_hop_us + posting_us * (peers - 1)
        delay_us += time_us(min(part_bytes, step_bytes), costs.channel_gbps)
        delay_us += costs.server_hop_us * is_relayed
        buffer_bytes = costs.buffer_bytes(step_bytes, min(STEPS, SHARED_STEPS // sharers))
        return lanes, part_bytes, delay_us, buffer_bytes / options.qps_per_peer

    def to_other_nics(self) -> Iterator[Message]:
        """PXN: what a GPU hands to other GPUs' NICs takes its link, beside the NICs' sending."""
        link_gbps = self._costs[SIMPLE.name].link_gbps
        for src, size_bytes in self._relayed_bytes.items():
            path = ServerPath(link_gbps, 0, link_gbps, (self._group.gpus[src],))
            yield Message(src, src, 0, size_bytes, turn_bytes(size_bytes), server_path=path)


def _channel_count(group: Group, options: Options) -> int:
    """Of the group, for its sends: as many as its rings have, rounded up to a power of two."""
    tuner = Tuner(group, options)
    rings = tuner.nics * tuner.blocks * options.channels_per_nic
    return 1 << ((rings if len(group.servers) > 1 else SERVER_CHANNELS) - 1).bit_length()


def sends(
    pairs: Sequence[tuple[int, int, int]], group: Group, options: Options, is_collective: bool
) -> Schedule:
    """Messages from (source, destination, bytes). Each pays for its own launch."""
    channels = sent_in = received_in = [0] * len(pairs)
    sender, stride = _Sender(group, options, is_collective), 1
    if len(pairs) == 1:  # a pipeline has very many of these
        return Schedule([*sender.messages(*pairs[0], 1, 1, True), *sender.to_other_nics()])
    if len(pairs) > SHARED_STEPS // STEPS:
        count = _channel_count(group, options)
        channels, sent_in, received_in = batches_of(group, pairs, count)
        stride = max(1, count // sender.channels)  # between the channels of one peer
    placed = list(zip(pairs, channels, sent_in, received_in, strict=True))
    remote = [
        (src, dst, channel % stride, sent, received)
        for (src, dst, _), channel, sent, received in placed
        if group.server_of[src] != group.server_of[dst]
    ]
    peers = Counter((src, sent) for src, _, _, sent, _ in remote)
    sending = Counter((src, channel, sent) for src, _, channel, sent, _ in remote)
    receiving = Counter((dst, channel, received) for _, dst, channel, _, received in remote)
    messages: list[Message] = []
    batches: dict[tuple[int, int, int], list[int]] = defaultdict(list)  # by member, channel, place
    for (src, dst, payload_bytes), channel, sent, received in placed:
        first = len(messages)
        shared = channel % stride
        sharers = min(
            BATCH_ROUNDS, max(sending[src, shared, sent], receiving[dst, shared, received])
        )
        messages += sender.messages(
            src, dst, payload_bytes, peers[src, sent], sharers, sent == received == 0
        )
        batches[src, channel, sent] += (numbers := range(first, len(messages)))
        batches[dst, channel, received] += numbers
    gates = [
        Gate(batches[member, channel, place - 1], later)
        for (member, channel, place), later in batches.items()
        if place
    ]
    return Schedule([*messages, *sender.to_other_nics()], gates=gates)


def _inside(
    src: int, dst: int, payload_bytes: int, group: Group, costs: Costs, sharers: int
) -> Message:
    size_bytes = costs.protocol.sent_bytes(payload_bytes)
    link_gbps, channels = costs.link_gbps, max(1, SERVER_CHANNELS / sharers)
    rate_gbps = min(link_gbps, channels * costs.channel_gbps)
    path = ServerPath(rate_gbps, 0, link_gbps, (group.gpus[src],), (group.gpus[dst],))
    last_step_bytes = min(size_bytes / channels, costs.protocol.step_bytes)
    delay_us = costs.launch_us + costs.send_us + time_us(last_step_bytes, costs.channel_gbps)
    sizes = size_bytes, turn_bytes(size_bytes)
    return Message(src, dst, 0, *sizes, server_path=path, delay_us=delay_us)
