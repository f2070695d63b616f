"""Which links are written as pcap files, where, and for how long."""

import math
import re
import shutil
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from testbed.engines.ns3 import Ns3Network
from testbed.errors import ScenarioError
from testbed.model.tables import NEVER
from testbed.plan.world import Plan
from testbed.scenario.schema import Record
from testbed.units import PS_PER_MS
from topologies.fabric import Fabric

OPEN_WINDOW_BYTES = 100_000_000  # per file, when no end is given
LEAST_FREE_BYTES = 1_000_000_000
FRAMES_PER_DISK_CHECK = 2048
RECORD_HEADER_BYTES = 16


def tapped_ports(record: Record, fabric: Fabric, folder: Path | None) -> dict[str, list[int]]:
    """The ports of each link that `record` names. It raises if they cannot be written."""
    if not record.pcap:
        if record.pcap_from_ms or record.pcap_until_ms is not None:
            raise ScenarioError("there is a pcap window but no link; name one with --pcap")
        return {}
    if folder is None:
        raise ScenarioError("record.pcap needs a folder for its files; pass `pcap_folder`")
    if record.pcap_until_ms is not None and record.pcap_until_ms <= record.pcap_from_ms:
        raise ScenarioError(
            f"the pcap window ends at {record.pcap_until_ms:g} ms, "
            f"which is not after its start at {record.pcap_from_ms:g} ms"
        )
    links = {link: fabric.find_ports(link) for link in record.pcap}
    owners: dict[int, str] = {}
    for link, ports in links.items():
        for port in ports:
            if owners.setdefault(port, link) != link:
                raise ScenarioError(f"pcap links '{owners[port]}' and '{link}' overlap; keep one")
    return links


@dataclass
class _File:
    path: Path
    ports: list[int]
    frames: int = 0
    size_bytes: int = 0
    cut_at_ms: float | None = None


class Recorder:
    """Taps the links at once, so make it before `as_prepared`; `start` it when there is a plan."""

    def __init__(self, network: Ns3Network, record: Record, folder: Path | None, run: str) -> None:
        links = tapped_ports(record, network.fabric, folder)
        assert folder is not None
        self._network, self._folder = network, Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._from_ps = round(record.pcap_from_ms * PS_PER_MS)
        until_ms = record.pcap_until_ms
        self._limit_bytes = OPEN_WINDOW_BYTES if until_ms is None else math.inf
        self._files = [
            _File(self._folder / _file_name(run, link), ports) for link, ports in links.items()
        ]
        self._file_of = {port: file for file in self._files for port in file.ports}
        for file in self._files:
            self._write_until(file, NEVER if until_ms is None else round(until_ms * PS_PER_MS))

    def _write_until(self, file: _File, until_ps: int) -> None:
        for port in file.ports:
            self._network.write_pcap(port, file.path, self._from_ps, until_ps)

    def start(self, plan: Plan) -> None:
        from testbed.simulation.probes.encoding import Encoder  # Scapy is slow to load

        self._run, self._encoder = plan.world["run"], Encoder(plan)
        self._network.encode_frames(self._frame)

    def _frame(self, packet_id: int) -> bytes:
        port, frame = self._encoder.encode(packet_id)
        file = self._file_of[port]
        file.frames += 1
        file.size_bytes += RECORD_HEADER_BYTES + len(frame)
        if file.size_bytes >= self._limit_bytes:
            self._cut(file, f"at {self._limit_bytes / 1e6:g} MB; give --pcap-window to write more")
        elif (
            file.frames % FRAMES_PER_DISK_CHECK == 0
            and shutil.disk_usage(self._folder).free < LEAST_FREE_BYTES
        ):
            self._cut(file, "as the disk is nearly full")
        return frame

    def _cut(self, file: _File, why: str) -> None:
        file.cut_at_ms = int(self._run["now_ps"]) / PS_PER_MS
        self._write_until(file, self._from_ps)
        warnings.warn(
            f"{file.path.name} stops {file.cut_at_ms:.3f} ms into the run, {why}", stacklevel=1
        )

    def finish(self) -> list[dict[str, Any]]:
        """What was written, for the summary."""
        for file in self._files:
            if not file.frames:
                problem = "nothing crossed that link in the window; links.csv lists those in use"
                warnings.warn(f"{file.path.name} is empty: {problem}", stacklevel=1)
        return [
            {"file": file.path.name, "frames": file.frames, "cut_at_ms": file.cut_at_ms}
            for file in self._files
        ]


def _file_name(run: str, link: str) -> str:
    if Path(run).is_absolute():  # a controller's file: results must not name its folder
        run = f"{zlib.crc32(run.encode()):08x}_{Path(run).name}"
    link = "".join(link.split()).replace(">", "-to-")
    return re.sub(r"[^\w.+-]", "_", f"{run}_{link}.pcap").lstrip("._")
