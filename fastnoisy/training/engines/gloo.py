"""Sums for Gloo that send each number once, as NCCL's do. Gloo's own send as much as an all-reduce, or more.

They take the arguments of DeepSpeed's backend. ZeRO asks only for sums over all ranks, and waits for each.
"""

import torch
import torch.distributed as dist


def reduce(tensor: torch.Tensor, dst: int, **_: object) -> None:
    """Pass a running sum around the ring, to end at `dst`."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    if (before := (rank - 1) % size) != dst:
        so_far = torch.empty_like(tensor)
        dist.recv(so_far, before)
        tensor += so_far
    if rank != dst:
        dist.send(tensor, (rank + 1) % size)


def reduce_scatter(output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: object) -> None:
    parts = torch.empty_like(input_tensor)
    dist.all_to_all_single(parts, input_tensor)
    output_tensor.copy_(parts.view(dist.get_world_size(), -1).sum(0))
