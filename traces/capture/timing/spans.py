"""The spans that capture adds to a profile, and what each stands for."""

from dataclasses import dataclass
from typing import Any, get_args

SPAN_PREFIX = "cc-testbed#"  # a span's name is this and its number


@dataclass(frozen=True)
class PieceSpan:
    """A piece of the timeline."""

    is_wanted: bool  # whether the profile's times will replace the clock's


@dataclass(frozen=True)
class CallSpan:
    """An operation is launched."""

    operation_id: int
    blocks: bool = False  # the call lasts until the operation ends


@dataclass(frozen=True)
class GraphSpan:
    """A CUDA graph is launched."""

    ids_by_kernel: list[list[int]]  # the operations that each of its NCCL kernels carries


@dataclass(frozen=True)
class WaitSpan:
    operation_ids: list[int]
    blocks: bool  # the host is known to stand still meanwhile


@dataclass(frozen=True)
class PollSpan:
    """Polls that did not see their operation end. They count as compute."""


SpanPurpose = PieceSpan | CallSpan | GraphSpan | WaitSpan | PollSpan

_KIND_BY_NAME = {kind.__name__: kind for kind in get_args(SpanPurpose)}


def purpose_to_json(purpose: SpanPurpose) -> tuple[str, dict[str, Any]]:
    return type(purpose).__name__, vars(purpose)


def purpose_from_json(stored: tuple[str, dict[str, Any]]) -> SpanPurpose:
    name, values = stored
    return _KIND_BY_NAME[name](**values)
