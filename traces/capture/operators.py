"""The c10d operators, and how a call to each becomes a node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from traces.capture.timeline import Entry


class Operator(NamedTuple):
    op: str
    payload: str  # the argument whose tensors count as `size_bytes`


OPERATORS = {
    "allreduce_": Operator("all_reduce", "tensors"),
    "allreduce_coalesced_": Operator("all_reduce", "tensors"),
    "allgather_": Operator("all_gather", "input_tensors"),
    "_allgather_base_": Operator("all_gather", "input_tensor"),
    "allgather_coalesced_": Operator("all_gather", "input_list"),
    "allgather_into_tensor_coalesced_": Operator("all_gather", "inputs"),
    "reduce_scatter_": Operator("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": Operator("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": Operator("reduce_scatter", "inputs"),
    "broadcast_": Operator("broadcast", "tensors"),
    "reduce_": Operator("reduce", "tensors"),
    "gather_": Operator("gather", "input_tensors"),
    "gather_into_tensor_": Operator("gather", "input_tensor"),  # from torch 2.14
    "scatter_": Operator("scatter", "input_tensors"),
    "alltoall_": Operator("all_to_all", "input_tensors"),
    "alltoall_base_": Operator("all_to_all", "input"),
    "barrier": Operator("barrier", ""),
    "monitored_barrier_": Operator("barrier", ""),
    "send": Operator("send", "tensors"),
    "recv_": Operator("recv", "tensors"),
    "recv_any_source_": Operator("recv", "tensors"),
}


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors of an argument that is one, a list of them, or a list of such lists."""
    if not isinstance(value, list):
        return [value] if isinstance(value, torch.Tensor) else []
    if value and isinstance(value[0], list):
        return [tensor for inner in value for tensor in inner]
    return value


def size_bytes(tensor: torch.Tensor) -> int:
    if tensor.is_sparse:
        return tensor._indices().nbytes + tensor._values().nbytes
    return tensor.nbytes


def entry_for(operator: Operator, arguments: dict[str, Any], members: Sequence[int]) -> Entry:
    """The node for one call. Operators name roots and peers by their place in `members`."""
    sizes = [size_bytes(tensor) for tensor in tensors_in(arguments.get(operator.payload))]
    entry: Entry = {"op": operator.op, "size_bytes": sum(sizes)}
    if "root_rank" in arguments:
        entry["root"] = arguments["root_rank"]
    if "tag" in arguments:
        entry["tag"] = arguments["tag"]
        peer = arguments.get("dst", arguments.get("src"))
        if peer is not None:
            entry["peer"] = members[peer]
    if operator.op == "all_to_all":
        if rows := arguments.get("input_split_sizes"):
            sizes = [sizes[0] * count // max(1, sum(rows)) for count in rows]
        if len(set(sizes)) > 1:
            entry["split_bytes"] = sizes
    return entry
