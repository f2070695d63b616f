"""The c10d operators, and how a call to each becomes an entry."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from traces import torch_private
from traces.capture.records.entries import Carrier, CollectiveOperation, Message, Operation
from traces.graph import POINT_TO_POINT, Op


class Operator(NamedTuple):
    op: Op
    payload: str  # the argument whose tensors count as `size_bytes`


OPERATORS = {
    "allreduce_": Operator("all_reduce", "tensors"),
    "allreduce_coalesced_": Operator("all_reduce", "tensors"),
    "allgather_": Operator("all_gather", "input_tensors"),
    torch_private.ALL_GATHER_INTO_TENSOR: Operator("all_gather", "input_tensor"),
    "allgather_coalesced_": Operator("all_gather", "input_list"),
    "allgather_into_tensor_coalesced_": Operator("all_gather", "inputs"),
    "reduce_scatter_": Operator("reduce_scatter", "input_tensors"),
    torch_private.REDUCE_SCATTER_TENSOR: Operator("reduce_scatter", "input_tensor"),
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
    return torch_private.sparse_size_bytes(tensor) if tensor.is_sparse else tensor.nbytes


def operation_for(
    operator: Operator, arguments: dict[str, Any], group: str, members: Sequence[int]
) -> Operation:
    """The entry for one call. Operators name roots and peers by their place in `members`."""
    op = operator.op
    sizes = [size_bytes(tensor) for tensor in tensors_in(arguments.get(operator.payload))]
    if op in POINT_TO_POINT:
        place = arguments.get("dst", arguments.get("src"))
        peer = None if place is None else members[place]
        return Message(op=op, size_bytes=sum(sizes), group=group, tag=arguments["tag"], peer=peer)
    root = arguments.get("root_rank", 0)
    collective = CollectiveOperation(op=op, size_bytes=sum(sizes), group=group, root=root)
    if op == "all_to_all":
        if rows := arguments.get("input_split_sizes"):
            sizes = [sizes[0] * count // max(1, sum(rows)) for count in rows]
        if len(set(sizes)) > 1:
            collective.split_bytes = sizes
    return collective


def carrier_of(keys: Any, group: Any, op: Op) -> Carrier | None:
    """What carries out a call with these dispatch keys; None if its tensors are on the host."""
    if not keys.has(torch_private.CUDA_KEY):
        return None
    if "cuda:nccl" not in dist.get_backend_config(group):
        return "staged"
    return "nccl" if group.size() > 1 or op in POINT_TO_POINT else "local"
