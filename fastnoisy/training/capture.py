"""Capturing work as a CUDA graph, so that a failure leaves the process fit to go on without one."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_)


class NotReplayableError(RuntimeError):
    pass


class NoReadsBack(TorchDispatchMode):
    """Refuses an operation that needs a tensor's values on the host, before CUDA sees it and breaks off the capture."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _INDEXING:
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if reads and any(isinstance(x, torch.Tensor) and x.device == self._device for x in tree_leaves(args)):
            raise NotReplayableError(f"{func} reads a value back from the device")
        return func(*args, **(kwargs or {}))


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Return a function that replays `work`, which has run before. Other threads may use the GPU meanwhile."""
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    try:
        _record(graph, pool, work, device)
    except Exception:
        # A capture that CUDA broke off leaves torch's allocator and generator waiting for its end.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
        with suppress(RuntimeError):
            _record(torch.cuda.CUDAGraph(), None, torch.empty(1, device=device).zero_, device)
        raise
    return graph.replay


def _record(graph: torch.cuda.CUDAGraph, pool: Any, work: Callable[[], object], device: torch.device) -> None:
    with (
        torch.cuda.stream(torch.cuda.current_stream(device)),  # torch.cuda.graph stays on its own after a failure
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
        NoReadsBack(device),
    ):
        work()
