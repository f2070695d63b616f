"""Operations whose messages go straight from each sender to each receiver."""

from collections.abc import Iterable, Sequence

from testbed.collectives.messages import Message, part_bytes_of

DIRECT = frozenset({"gather", "scatter", "all_to_all"})


def direct_messages(
    pairs: Iterable[tuple[int, int, int]], servers: Sequence[int], qps: int, sharers: int = 1
) -> list[Message]:
    """Independent messages from (source, destination, bytes)."""
    messages = []
    for src, dst, size_bytes in pairs:
        if servers[src] == servers[dst]:
            size_bytes = max(1, size_bytes)
            messages.append(Message(src, dst, 0, size_bytes, size_bytes, 0, (), 1, sharers))
        else:
            part_bytes = part_bytes_of(size_bytes, qps)
            messages += [Message(src, dst, lane, part_bytes, part_bytes) for lane in range(qps)]
    return messages


def direct_pairs(
    op: str, root: int, sizes: Sequence[int], splits: Sequence[Sequence[int]]
) -> list[tuple[int, int, int]]:
    ranks = range(len(sizes))
    if op == "gather":
        pairs = [(src, root, sizes[src]) for src in ranks]
    elif op == "scatter":
        pairs = [(root, dst, max(sizes) // len(sizes)) for dst in ranks]
    else:
        pairs = [
            (src, dst, splits[src][dst] if splits[src] else sizes[src] // len(sizes))
            for src in ranks
            for dst in ranks
        ]
    return [(src, dst, size_bytes) for src, dst, size_bytes in pairs if src != dst and size_bytes]
