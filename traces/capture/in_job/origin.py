"""What a trace says about the machine and software that it came from."""

import platform
import re
from pathlib import Path

import torch
import torch.distributed as dist


def job_origin(clock: str) -> dict[str, str]:
    """This rank's hardware, back end and versions, and what its `clock` measures."""
    backend = str(dist.get_backend())  # undefined if the job left the choice to torch
    return {
        "source": "live capture",
        "hardware": _processor(),
        "backend": dist.get_backend_config() if backend == "undefined" else backend,
        "clock": clock,
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    model = listing.exists() and re.search(r"model name\s*: (.+)", listing.read_text("utf-8"))
    return model[1] if model else f"{platform.machine()} CPU"
