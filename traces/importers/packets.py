"""Stream the new payload of RoCE and TCP packets out of capture files.

Scapy reads the files. Its dissectors are far too slow for training traffic, so the few header
fields that matter are unpacked here. Lengths come from the headers, never from what was captured.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from struct import Struct
from struct import error as ShortRead
from typing import Any, NamedTuple

from scapy.error import Scapy_Exception
from scapy.utils import RawPcapNgReader, RawPcapReader

from traces.graph import TraceError
from traces.importers import files

HEADER_BYTES = 256
# By link type: where its EtherType is, if it has one, and where the link header ends.
LINK_HEADERS = {
    0: (None, 4),  # BSD loopback
    1: (12, 14),  # Ethernet
    101: (None, 0),  # raw IP
    108: (None, 4),  # OpenBSD loopback
    113: (14, 16),  # Linux cooked
    228: (None, 0),  # raw IPv4
    229: (None, 0),  # raw IPv6
    276: (0, 20),  # Linux cooked, version 2
}
VLAN_TYPES = (b"\x81\x00", b"\x88\xa8", b"\x91\x00")
# RoCEv1, the last, has a routing header laid out as IPv6's.
IP_TYPES = (b"\x08\x00", b"\x86\xdd", b"\x89\x15")
MAPPED_IPV4 = bytes(10) + b"\xff\xff"
TCP, UDP, ROCE_V1, TCP_SYN, ROCE_PORT = 6, 17, 0x1B, 0x02, 4791
UDP_BYTES = 8
IPV4 = Struct("!BxH2xHxB2x4s4s")  # header length, length, fragment, protocol, addresses
IPV6 = Struct("!4xHBx16s16s")  # payload length, protocol, addresses
TCP_HEADER = Struct("!HHI4xBB")  # ports, sequence number, header length, flags
UDP_HEADER = Struct("!2xHH")  # destination port, length
BTH = Struct("!BB2xII")  # opcode, pad count, queue pair, sequence number
ROCE_OVERHEAD_BYTES = 12 + 4  # BTH, ICRC
# The connected opcodes that carry data, and the bytes of their extension headers.
SENDS = {0x00: 0, 0x01: 0, 0x02: 0, 0x03: 4, 0x04: 0, 0x05: 4, 0x16: 4, 0x17: 4}
WRITES = {0x06: 16, 0x07: 0, 0x08: 0, 0x09: 4, 0x0A: 16, 0x0B: 20}
READ_RESPONSES = {0x0D: 4, 0x0E: 0, 0x0F: 4, 0x10: 4}
LAST_READ_RESPONSES = (0x0F, 0x10)
REQUESTS = (0x0C, 0x13, 0x14)  # reads and atomics
EXTENSION_BYTES = SENDS | WRITES | READ_RESPONSES
UNRELIABLE_CONNECTED = 0x20
# By an opcode's top three bits: reliable datagram, XRC and the vendors' own.
UNREAD_TRANSPORTS = (2, 5, 6, 7)
MAX_AWAITED_PACKETS = 1 << 16


class Flow(NamedTuple):
    """One direction of a connection. RoCEv2 names only the receiver's queue pair."""

    source: bytes
    destination: bytes
    source_port: int | None
    destination_port: int


def _ahead(sequence: int, expected: int, bits: int) -> int:
    """How far `sequence` is past `expected`, on a counter that wraps."""
    half = 1 << (bits - 1)
    return (sequence - expected + half) % (2 * half) - half


@dataclass(slots=True)
class _Gap:
    time_ns: int
    packets: int  # that are still missing


@dataclass
class _Sequence:
    """The numbered packets of one queue pair."""

    expected: int | None = None
    may_jump: bool = False  # reads take numbers from the same counter as writes and sends
    packets: int = 0
    size_bytes: int = 0
    gaps: list[_Gap] = field(default_factory=list)
    awaited: dict[int, _Gap] = field(default_factory=dict)

    def is_new(self, number: int, size_bytes: int, time_ns: int) -> bool:
        skipped = 0 if self.expected is None else _ahead(number, self.expected, 24)
        if skipped >= 0:
            self.expected = number + 1
        elif gap := self.awaited.pop(number, None):
            gap.packets -= 1
        else:
            return False
        # Lost before the tap, or overtaken. A longer jump is a new connection.
        if 0 < skipped <= MAX_AWAITED_PACKETS and not self.may_jump:
            self.gaps.append(_Gap(time_ns, skipped))
            if len(self.awaited) > MAX_AWAITED_PACKETS:
                self.awaited.clear()
            numbers = ((number - back) & 0xFFFFFF for back in range(1, skipped + 1))
            self.awaited.update(dict.fromkeys(numbers, self.gaps[-1]))
        self.may_jump &= skipped < 0
        self.packets += 1
        self.size_bytes += size_bytes
        return True


@dataclass
class Payloads:
    """Counts each byte once, however often it was sent or seen."""

    repeated_packets: int = 0
    short_packets: int = 0
    unread_packets: int = 0
    _next_byte: dict[Flow, int] = field(default_factory=dict)
    _sequences: dict[tuple[Flow, bool], _Sequence] = field(
        default_factory=lambda: defaultdict(_Sequence)
    )

    def read(self, paths: Sequence[Path]) -> Iterator[tuple[int, Flow, int]]:
        """The time, flow and new bytes of each packet that has any."""
        frames: Iterable[tuple[int, int, bytes, int]] = heapq.merge(*map(_frames, paths))
        for time_ns, link_type, frame, wire_bytes in frames:
            try:
                found = self._decode(time_ns, link_type, frame, wire_bytes)
            except (ShortRead, IndexError):
                self.short_packets += 1
                continue
            if found and found[1] > 0:
                yield time_ns, *found

    def _decode(
        self, time_ns: int, link_type: int, frame: bytes, wire_bytes: int
    ) -> tuple[Flow, int] | None:
        type_at, at = LINK_HEADERS[link_type]
        if type_at is not None:
            while frame[type_at : type_at + 2] in VLAN_TYPES:
                type_at, at = at + 2, at + 4
            if frame[type_at : type_at + 2] not in IP_TYPES:
                return None
        if frame[at] >> 4 == 4:
            first, length, fragment, protocol, source, destination = IPV4.unpack_from(frame, at)
            if fragment & 0x1FFF:
                return None
            header_bytes = (first & 0x0F) * 4
            length -= header_bytes
        else:
            length, protocol, source, destination = IPV6.unpack_from(frame, at)
            source, destination = (end.removeprefix(MAPPED_IPV4) for end in (source, destination))
            header_bytes = IPV6.size
        at += header_bytes
        if length <= 0:  # segmentation offload leaves the length of a large packet at zero
            length = wire_bytes - at
        if protocol == TCP:
            from_port, to_port, sequence, words, flags = TCP_HEADER.unpack_from(frame, at)
            flow = Flow(source, destination, from_port, to_port)
            if flags & TCP_SYN:
                self._next_byte[flow] = sequence + 1
                return None
            return flow, self._new_tcp_bytes(flow, sequence, length - (words >> 4) * 4)
        if protocol == UDP and UDP_HEADER.unpack_from(frame, at)[0] == ROCE_PORT:
            at, length = at + UDP_BYTES, length - UDP_BYTES
        elif protocol != ROCE_V1:
            return None
        opcode, flags, queue_pair, sequence = BTH.unpack_from(frame, at)
        self.unread_packets += opcode >> 5 in UNREAD_TRANSPORTS
        opcode &= ~UNRELIABLE_CONNECTED
        flow = Flow(source, destination, None, queue_pair & 0xFFFFFF)
        # Responses to reads are numbered by the other side.
        counter = (flow, opcode in READ_RESPONSES)
        if opcode in EXTENSION_BYTES:
            size_bytes = length - ROCE_OVERHEAD_BYTES - EXTENSION_BYTES[opcode] - (flags >> 4 & 3)
            numbered = self._sequences[counter]
            if numbered.is_new(sequence & 0xFFFFFF, size_bytes, time_ns):
                numbered.may_jump |= opcode in LAST_READ_RESPONSES
                return flow, size_bytes
            self.repeated_packets += 1
        elif opcode in REQUESTS:
            self._sequences[counter].may_jump = True
        return None

    def _new_tcp_bytes(self, flow: Flow, sequence: int, size_bytes: int) -> int:
        """How far the stream has advanced, which includes segments that the capture missed."""
        if size_bytes <= 0:
            return 0
        advance = _ahead(sequence + size_bytes, self._next_byte.setdefault(flow, sequence), 32)
        if advance <= 0:
            self.repeated_packets += 1
            return 0
        self._next_byte[flow] += advance
        return advance

    def missed(self) -> Iterator[tuple[int, Flow, int, int]]:
        """The time, flow, packets and likely bytes of each run of RoCE packets never seen."""
        for (flow, _), sequence in self._sequences.items():
            for gap in sequence.gaps:
                if gap.packets:
                    likely_bytes = gap.packets * sequence.size_bytes // sequence.packets
                    yield gap.time_ns, flow, gap.packets, likely_bytes


def _frames(path: Path) -> Iterator[tuple[int, int, bytes, int]]:
    """The time, link type, first bytes and length on the wire of each frame."""
    with files.reading(path) as file:
        try:
            reader: Any = RawPcapReader(file)  # type: ignore[arg-type]
        except Scapy_Exception:
            raise TraceError("its capture header is cut short or damaged; copy it again") from None
        is_ng = isinstance(reader, RawPcapNgReader)
        whole_until = file.tell()
        for frame, facts in reader:
            if is_ng:
                if facts.tshigh is None:
                    raise TraceError("its packets have no times; capture it again with tcpdump")
                time_ns = (facts.tshigh << 32 | facts.tslow) * 10**9 // facts.tsresol
                link_type = facts.linktype
            else:
                time_ns = facts.sec * 10**9 + facts.usec * (1 if reader.nano else 1000)
                link_type = reader.linktype & 0xFFFF
                whole_until += 16 + facts.caplen
            if link_type not in LINK_HEADERS:
                raise TraceError(f"link type {link_type} is not Ethernet, IP, loopback or cooked")
            yield time_ns, link_type, frame[:HEADER_BYTES], facts.wirelen
        # Scapy stops quietly at a cut. Every pcapng block ends with its own length.
        if not (_ends_with_block(file, reader.endian) if is_ng else file.tell() == whole_until):
            raise TraceError("cut short inside a packet; copy it again, or mend it with editcap")


def _ends_with_block(file: Any, endian: str) -> bool:
    length = Struct(f"{endian}I")
    end = file.tell()
    if file.read(1):
        return False
    file.seek(end - 4)
    tail = file.read(4)
    (block_bytes,) = length.unpack(tail)
    if not 12 <= block_bytes <= end:
        return False
    file.seek(end - block_bytes + 4)
    return bool(file.read(4) == tail)
