"""Counting, on any device, what costs time on several GPUs: waits for the device, and bytes asked of the network."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_LAPS = {"allreduce": 2, "reduce": 1, "reduce_scatter": 1, "allgather": 1, "alltoall": 1, "broadcast": 1}
"""On a ring of N ranks, each sends on average (N - 1) / N of a collective's whole tensor this many times."""


class _Counting(TorchDispatchMode):
    def __init__(self, costs: Counter[str]) -> None:
        super().__init__()
        self._costs = costs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default:
            self._costs["reads"] += 1
        elif func is torch.ops.c10d.send.default:
            self._costs["bytes_asked"] += args[0][0].nbytes
        elif func.namespace == "c10d" and func is not torch.ops.c10d.recv_.default:
            kind = max((kind for kind in _LAPS if func.__name__.lstrip("_").startswith(kind)), key=len)
            whole = max(sum(x.nbytes for x in tree_leaves(side) if isinstance(x, torch.Tensor)) for side in args)
            ranks = dist.get_world_size()
            self._costs["bytes_asked"] += _LAPS[kind] * whole * (ranks - 1) // ranks
        return func(*args, **(kwargs or {}))


@contextmanager
def counted_costs() -> Iterator[Counter[str]]:
    """Count `reads` of a value, DeepSpeed's `waits` for the device, and the `bytes_asked` by the collectives."""
    from fastnoisy.training.engines.zero import deepspeed

    costs = Counter(reads=0, waits=0, bytes_asked=0)
    accelerator = deepspeed.get_accelerator()
    with patch.object(accelerator, "synchronize", lambda *_: costs.update(["waits"])), _Counting(costs):
        yield costs
