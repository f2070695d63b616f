"""What an algorithm makes: messages on lanes, each lane with its own queue pairs and its NIC."""

from collections.abc import Iterable
from dataclasses import dataclass, field

SLICE_BYTES = 512 << 10
LEAST_PIECE_BYTES = 1024  # small collectives use fewer lanes

Sizes = tuple[int, int, int]  # a message's size, slice and lead


@dataclass(frozen=True, slots=True)
class Message:
    src: int  # positions in the group
    dst: int
    lane: int  # messages with the same ends and lane share a queue pair
    size_bytes: int
    slice_bytes: int
    lead_bytes: int = 0
    feeders: tuple[int, ...] = ()
    server_hops: int = 0  # on the server link, the GPU-to-GPU steps; 0 on the fabric
    sharers: int = 1  # on the server link, the messages that divide its rate


def part_bytes_of(total_bytes: int, parts: int) -> int:
    return max(1, -(-total_bytes // parts))


def streamed(size_bytes: int) -> Sizes:
    """For a message that is passed on slice by slice, as it arrives."""
    return size_bytes, min(SLICE_BYTES, max(LEAST_PIECE_BYTES * 4, size_bytes // 16)), 0


@dataclass
class Lanes:
    """Builds one collective's messages, lane by lane. Each method returns their numbers."""

    servers: list[list[int]]  # the members on each
    count: int
    nics: int
    messages: list[Message] = field(default_factory=list)

    def between(
        self,
        lane: int,
        src: int,
        dst: int,
        sizes: Sizes,
        feeders: Iterable[int],
    ) -> list[int]:
        """A message between servers."""
        nic = lane % self.nics
        ends = self.servers[src][nic], self.servers[dst][nic]
        self.messages.append(Message(*ends, lane, *sizes, tuple(feeders)))
        return [len(self.messages) - 1]

    def within(
        self, lane: int, server: int, sizes: Sizes, feeders: Iterable[int], hops: int
    ) -> list[int]:
        """A message through a server's GPUs, or just its feeders if there is no step to take."""
        if hops == 0:
            return list(feeders)
        ends = self.servers[server][0], self.servers[server][-1]
        self.messages.append(Message(*ends, lane, *sizes, tuple(feeders), hops, self.count))
        return [len(self.messages) - 1]

    def hops(self, server: int) -> int:
        return len(self.servers[server]) - 1
