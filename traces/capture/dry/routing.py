"""Choices by scores that a dry run does not have, as when a router picks each token's experts."""

from typing import Any

import torch
from torch import Tensor

from traces.capture.emulation.placement import CPU
from traces.capture.emulation.signatures import Schema

CHOOSERS = frozenset(["topk", "argmax", "multinomial"])
LARGEST_CHOICE = 1 << 20  # elements
_arange = torch.arange

was_used = False


def is_choice(schema: Schema, inputs: list[Tensor]) -> bool:
    chooses = schema.short_name in CHOOSERS or (schema.short_name == "max" and schema.returns == 2)
    return chooses and not schema.written and inputs[0].is_floating_point() and inputs[0].dim() > 0


def choose_evenly(arguments: dict[str, Any], chosen: Tensor, skew: float) -> None:
    """Fill `chosen` so that option i gets a share in proportion to (i + 1) ** -skew."""
    global was_used
    if not 0 < chosen.numel() <= LARGEST_CHOICE:
        return
    axis = -1 if arguments.get("dim") is None else arguments["dim"]
    options = arguments["self"].shape[axis]
    each = arguments.get("k", arguments.get("num_samples", 1))
    rows = chosen.numel() // each
    was_used |= "k" in arguments and rows > 1
    weights = _arange(1, options + 1, dtype=torch.float64, device=CPU) ** -skew
    quotas = weights / weights.sum() * rows * each
    while quotas.max() > rows * (1 + 1e-9):  # a token picks an expert only once
        quotas = quotas.clamp(max=rows)
        open_ = quotas < rows
        quotas[open_] *= (rows * each - quotas[~open_].sum()) / quotas[open_].sum()
    # Picks are dealt column by column. No expert has more picks than there are tokens, so no
    # token gets one expert twice.
    middles = _arange(rows * each, dtype=torch.float64, device=CPU) + 0.5
    picks = torch.searchsorted(quotas.cumsum(0), middles).clamp(max=options - 1)
    by_choice = chosen.movedim(axis, 0) if each > 1 else chosen
    by_choice.copy_(picks.view(by_choice.shape))
