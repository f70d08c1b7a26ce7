"""This process's place in a torchrun job, and the few collectives that the rest needs."""

import atexit
import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from fastnoisy.errors import FastnoisyError


@dataclass(frozen=True)
class Cluster:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add up a tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        """Average tensors over the ranks, in place and in one exchange."""
        if self.size > 1 and tensors:
            flat = self.sum(torch.cat([tensor.flatten() for tensor in tensors])) / self.size
            parts = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(list(tensors), [part.view_as(like) for part, like in zip(parts, tensors, strict=True)])

    def on_main(self, function: Callable[[], Any]) -> Any:
        """Call `function` on rank 0 alone. Every rank gets its result, which is JSON data, or its FastnoisyError."""
        if self.size == 1:
            return function()
        encoded = b""
        if self.is_main:
            try:
                encoded = json.dumps({"result": function()}).encode()
            except FastnoisyError as error:
                encoded = json.dumps({"error": str(error)}).encode()
        length = int(self.sum(torch.tensor(len(encoded), device=self.device)))
        message = torch.frombuffer(bytearray(encoded or length), dtype=torch.uint8).to(self.device)
        outcome = json.loads(self.sum(message).cpu().numpy().tobytes())
        if "error" in outcome:
            raise FastnoisyError(outcome["error"])
        return outcome["result"]


def join_cluster() -> Cluster:
    """Pick this rank's device and, under torchrun, meet the other ranks. The group lasts as long as the process."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        local_rank = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if local_rank >= torch.cuda.device_count():
            raise FastnoisyError(
                f"This node has more ranks than its {torch.cuda.device_count()} GPUs. Lower --nproc-per-node."
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        ensure_process_group(device)
    return Cluster(device, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Cluster(device)


def ensure_process_group(device: torch.device) -> None:
    """Start the default process group, of this process alone if there is no other."""
    if dist.is_initialized():
        return
    store: dist.Store
    store, rank, size = dist.HashStore(), 0, 1
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        store, rank, size = next(dist.rendezvous("env://"))
        # torchrun keeps its store across restarts, with the addresses of the dead workers in it.
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
    backend, bound = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=bound)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # Gloo's threads need the GIL to drop the last collective's tensors, and abort if Python is gone by then.
    time.sleep(0.2)
