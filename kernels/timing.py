"""Timing for the kernel benchmarks."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def microseconds(work: Callable[[], object], calls: int = 20, samples: int = 15) -> dict[str, float]:
    """Return the median and the deciles of one call's time.

    On a GPU it is device time: `calls` calls are replayed from a CUDA graph, so Python's overhead is left out.
    """
    work()
    if DEVICE.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                work()
        graph.replay()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        times = [start.elapsed_time(end) * 1e3 / calls for start, end in itertools.pairwise(events)]
    else:
        times = []
        for _ in range(3):
            started = time.perf_counter()
            work()
            times.append((time.perf_counter() - started) * 1e6)
    deciles = statistics.quantiles(times, n=10, method="inclusive")
    return {"median": statistics.median(times), "p10": deciles[0], "p90": deciles[-1]}
