"""On a CPU, each core takes a few images through the whole network.

Their activations stay in the cache, and no core waits for another after each layer. That wait is long whenever a
decoding thread has taken the other's place.
"""

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from fastnoisy.models.inference.checking import Network

_PIXELS = 4 * 224 * 224
"""In one part of a batch. Fewer leave the matrix products too short, and more leave the cache."""
_MOST_STREAMS = 16
"""Each holds the GIL between layers. A machine with more cores gives each stream several."""


class InStreams:
    def __init__(self, network: Network) -> None:
        self._network = network

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        threads = torch.get_num_threads()
        threads_each = math.ceil(threads / _MOST_STREAMS)
        streams = threads // threads_each
        rounds = math.ceil(images[:, 0].numel() / (_PIXELS * streams))
        if streams == 1 or len(images) < streams:
            return torch.cat([self._network(part) for part in images.tensor_split(min(rounds, len(images)))])
        parts = images.tensor_split(min(rounds * streams, len(images)))
        return torch.cat(list(_pool(streams, threads_each, os.getpid()).map(self._network, parts)))


@cache
def _pool(streams: int, threads_each: int, process: int) -> ThreadPoolExecutor:
    """Return threads that each compute with `threads_each` cores. A forked process needs its own."""
    threads = torch.get_num_threads()
    all_started = threading.Barrier(streams)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first call takes the process's count, and would undo the next line
        torch.set_num_threads(threads_each)
        all_started.wait()

    pool = ThreadPoolExecutor(streams, "inference")
    list(pool.map(start, range(streams)))
    torch.set_num_threads(threads)  # the last count that was set is also that of threads yet to start
    return pool
