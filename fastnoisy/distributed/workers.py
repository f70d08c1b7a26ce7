"""Spreading work over the cores."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import wait
from typing import Any, TypeVar

from fastnoisy.errors import FastnoisyError

T = TypeVar("T")
R = TypeVar("R")

_function: Callable[[Any], Any]


def ranks_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def usable_cores() -> int:
    """Return this rank's share of the node's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // ranks_on_node(), 1)


def in_processes(function: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[R]:
    """Map in worker processes, and yield the results in order. `function` is sent to each worker only once."""
    if min(workers, len(items)) <= 1:
        yield from map(function, items)
        return
    # Forked workers inherit the function, and start without importing the user's script again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(min(workers, len(items)), context, _start_worker, (function,))
    try:
        yield from pool.map(_call, items)
    except BrokenProcessPool as error:
        raise FastnoisyError("A worker was killed, perhaps for lack of memory. Try fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    """Exit when the parent dies. An orphaned worker would keep holding the folder's lock, which it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
