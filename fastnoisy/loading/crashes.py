"""Remembering that a process crashed while a GPU decoder was in it, so that its restart can take another."""

import faulthandler
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fastnoisy.storage.download_cache import cache_folder

_MEMORY_FAULTS = ("Segmentation fault", "Bus error")
"""Not an abort, which is how NCCL ends the ranks that survive."""


def _folder() -> Path:
    return cache_folder() / "crashes"


@contextmanager
def watched(run_id: str, rank: int, decoder: str) -> Iterator[None]:
    """Send the report of a fatal signal to a file on this node. It stays only if the process dies in the block."""
    path = _folder() / f"{run_id}.{rank}.{decoder}"
    was_enabled = faulthandler.is_enabled()
    with ExitStack() as stack:
        with suppress(OSError):  # a node with no writable cache can still train
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(path.unlink, missing_ok=True)
            faulthandler.enable(stack.enter_context(path.open("w")))
            stack.callback(lambda: faulthandler.enable(2) if was_enabled else faulthandler.disable())
        yield


def crashed_decoders(run_id: str) -> dict[str, str]:
    """Return the decoders beside which the run has crashed on this node, with the path of each one's report."""
    crashed = {}
    for path in _folder().glob(f"{run_id}.*"):
        if any(fault in path.read_text(errors="replace") for fault in _MEMORY_FAULTS):
            crashed[path.suffix.removeprefix(".")] = str(path)
    return crashed
