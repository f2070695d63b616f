"""What a launch asks of the ranks that it starts."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from traces.graph import TraceError

SETTINGS_VARIABLE = "CC_TESTBED_CAPTURE"


@dataclass(frozen=True)
class Window:
    """The iterations to keep."""

    skip_iterations: int = 0
    iterations: int | None = None
    use_profiler: bool = False  # time them as on a GPU, even without one

    def __post_init__(self) -> None:
        if self.skip_iterations < 0 or (self.iterations is not None and self.iterations < 1):
            raise TraceError("skip 0 or more iterations, and capture at least 1")

    def __contains__(self, iteration: int) -> bool:
        kept = iteration - self.skip_iterations
        return kept >= 0 and (self.iterations is None or kept < self.iterations)


@dataclass(frozen=True)
class CaptureSettings:
    out: Path  # the trace to write
    window: Window
    launch: str  # names this launch among those that share in a run
    command: str  # as the trace may publish it

    @property
    def rank_folder(self) -> Path:
        """Where the ranks keep their files, in a folder for each run."""
        return Path(f"{self.out.absolute()}.ranks")

    def to_text(self) -> str:
        return json.dumps(asdict(self) | {"out": str(self.out.absolute())})

    @staticmethod
    def from_text(text: str) -> "CaptureSettings":
        stored = json.loads(text)
        window = Window(**stored["window"])
        return CaptureSettings(Path(stored["out"]), window, stored["launch"], stored["command"])
