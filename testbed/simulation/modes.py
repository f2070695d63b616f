"""Whether a run simulates packets or fast-forwards, and how far it checks itself."""

from enum import Enum

from testbed.errors import ScenarioError


class Mode(Enum):
    EXACT = "exact"  # every packet
    FAST_FORWARD = "fast-forward"  # fluid wherever it can run, whatever the audit finds
    DEFAULT = "default"  # fluid where that is safe, and packets where the audit finds it wrong


class Audit(Enum):
    NONE = "none"
    SHORT = "short"
    LONG = "long"  # --check


def asked_mode(exact: bool, fast_forward: bool) -> Mode:
    if exact and fast_forward:
        raise ScenarioError("--exact and --fast-forward contradict each other; give one or neither")
    return Mode.EXACT if exact else Mode.FAST_FORWARD if fast_forward else Mode.DEFAULT


def audit_for(mode: Mode, check: bool = False) -> Audit:
    """For a run whose times are reported. A job's run alone is not audited."""
    return Audit.LONG if check else Audit.SHORT if mode is Mode.DEFAULT else Audit.NONE
