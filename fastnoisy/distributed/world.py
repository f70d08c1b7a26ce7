"""This process's place in a torchrun job, and the few collectives that the rest needs."""

import atexit
import json
import os
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from fastnoisy.distributed.network import GLOO_INTERFACE, choose_gloo_interface
from fastnoisy.errors import FastnoisyError

_PATIENCE = timedelta(hours=6)
"""The timeout of CPU collectives. It is long because rank 0 may work alone for hours, as in a large audit.

It does not delay the report of a dead rank, whose closed connection is noticed at once.
"""
_CONNECTING = timedelta(minutes=2)
"""For ranks that have just met to open their connections, which takes seconds."""


@dataclass(frozen=True)
class World:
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

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-gather tensors of equal shape, and concatenate them along the first axis."""
        if self.size == 1:
            return tensor
        whole = tensor.new_empty((self.size * len(tensor), *tensor.shape[1:]))
        dist.all_gather(list(whole.chunk(self.size)), tensor.contiguous())
        return whole

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        """Average tensors over the ranks, in place and with one all-reduce."""
        if self.size > 1 and tensors:
            flat = self.sum(torch.cat([tensor.flatten() for tensor in tensors])) / self.size
            parts = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(list(tensors), [part.view_as(like) for part, like in zip(parts, tensors, strict=True)])

    def vote(self, values: Sequence[int]) -> Callable[[], list[int]]:
        """Start an all-reduce of each value's maximum, on the CPU. Return a function that waits for the result."""
        if self.size == 1:
            return lambda: list(values)
        tensor = torch.tensor(values)
        work = dist.all_reduce(tensor, dist.ReduceOp.MAX, _host_group(), async_op=True)

        def result() -> list[int]:
            work.wait()
            return tensor.tolist()

        return result

    def share(self, message: bytes) -> list[bytes]:
        """Return every rank's message. They may differ in length."""
        if self.size == 1:
            return [message]
        lengths = self.vote([len(message) if rank == self.rank else 0 for rank in range(self.size)])()
        longest = max(*lengths, 1)  # torch takes no empty buffer
        messages = torch.empty(self.size, longest, dtype=torch.uint8)
        own = torch.frombuffer(bytearray(message.ljust(longest)), dtype=torch.uint8)
        dist.all_gather(list(messages), own, _host_group())
        return [row[:length].tobytes() for row, length in zip(messages.numpy(), lengths, strict=True)]

    def broadcast(self, message: bytes) -> bytes:
        """Return rank 0's message on every rank."""
        (length,) = self.vote([len(message) if self.is_main else 0])()
        if self.size == 1 or not length:
            return message[:length]
        buffer = bytearray(message if self.is_main else length)
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, _host_group())
        return bytes(buffer)

    def collect(self, function: Callable[[], Any]) -> list[Any]:
        """Call `function` on every rank, and return all ranks' results, which must be JSON data.

        If it raises a FastnoisyError on any rank, every rank raises the first one, so none is left waiting.
        """
        if self.size == 1:
            return [function()]
        try:
            encoded = json.dumps({"result": function()}).encode()
        except FastnoisyError as error:
            encoded = json.dumps({"error": str(error)}).encode()
        outcomes = [json.loads(message) for message in self.share(encoded)]
        if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
            raise FastnoisyError(errors[0])
        return [outcome["result"] for outcome in outcomes]

    def agrees_on(self, function: Callable[[], str]) -> bool:
        """Return whether `function` gives the same on every rank. With one rank, it is not called."""
        return self.size == 1 or len(set(self.collect(function))) == 1

    def on_main(self, function: Callable[[], Any]) -> Any:
        """Call `function` on rank 0 alone. Every rank gets its result, or its FastnoisyError."""
        return self.collect(function if self.is_main else lambda: None)[0]


@cache
def _host_group() -> Any:
    """Return a gloo group for small messages, which then need not wait for the GPU's queue."""
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def join_world(patience: timedelta = dist.default_pg_timeout) -> World:
    """Pick this rank's device and, under torchrun, join the process group, which lasts as long as the process.

    `patience` is how long to wait for the other ranks.
    """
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
        ensure_process_group(device, patience)
        _host_group()
    return World(device, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else World(device)


def ensure_process_group(device: torch.device, patience: timedelta = dist.default_pg_timeout) -> None:
    """Start the default process group, of this process alone if there is no other."""
    if dist.is_initialized():
        return
    store: dist.Store
    store = dist.HashStore()
    rank = 0
    size = 1
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        store, rank, size = _meet(patience)
    backend, bound = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=bound)
    atexit.register(_leave)


def _meet(patience: timedelta) -> tuple[dist.Store, int, int]:
    """Return the store of this attempt, the rank and the number of ranks."""
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=patience))
        store = dist.PrefixStore(_agree_on_attempt(store, rank, size), store)
        choose_gloo_interface(store, rank, size)
    except dist.DistError as error:
        raise FastnoisyError(
            f"The ranks did not all meet at {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}. Check that every "
            "node has started, and that no firewall is between them. If other nodes cannot reach that address, use "
            f"launchers/elastic.sh, or give torchrun each node's address as --local-addr. Torch: {error}"
        ) from error
    _try_gloo(store, rank, size)
    store.set_timeout(dist.default_pg_timeout)
    return store, rank, size


def _try_gloo(store: dist.Store, rank: int, size: int) -> None:
    """Connect all pairs of ranks once. A real group would wait out its long timeout for a rank that cannot connect."""
    try:
        group = dist.ProcessGroupGloo(dist.PrefixStore("trial", store), rank, size, _CONNECTING)
        if store.add("connected", 1) == size:
            store.set("all connected", "")
        store.wait(["all connected"], _CONNECTING)
        del group  # only now, when no rank is still connecting to this one
    except RuntimeError as error:
        raise FastnoisyError(
            f"The ranks have met, but cannot all connect to each other. Set {GLOO_INTERFACE} to the interface that "
            f"links the nodes, and let the firewall pass all TCP ports between them. Gloo: {error}"
        ) from error


def _agree_on_attempt(store: dist.Store, rank: int, size: int) -> str:
    """Return a key prefix that all ranks share, and that is new for this restart of the workers.

    torchrun's store survives restarts, and still holds the dead workers' addresses. The restart count is no use as a
    prefix, because it differs between nodes. So each rank posts a random token, and rank 0 replies under that token
    with the prefix. It may first read a dead rank's token, so it repeats until every rank has acknowledged.
    """
    name = secrets.token_hex(8)
    if rank:
        store.set(f"question/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.add(f"heard/{name}", 1)
        return name
    while store.add(f"heard/{name}", 0) < size - 1:
        for other in range(1, size):
            store.set(f"answer/{store.get(f'question/{other}').decode()}", name)
        time.sleep(0.02)  # a poll that is short beside a worker's start-up
    return name


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # Give gloo's threads time to free the last collective's tensors. That needs the GIL, and aborts after shutdown.
    time.sleep(0.2)
