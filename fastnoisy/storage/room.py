"""Refusing at the start what a node has no room for. Otherwise the kernel would end the job, perhaps hours later."""

import shutil
import tempfile

from fastnoisy.errors import FastnoisyError


def available_memory() -> int:
    import psutil

    return psutil.virtual_memory().available


def require_memory(size: int, ranks: int, work: str, remedy: str) -> None:
    """Fail unless each of the node's ranks can have `size` bytes."""
    if size * ranks > (free := available_memory()):
        raise FastnoisyError(
            f"{work} needs {size * ranks / 1e9:.1f} GB of this node's memory, and {free / 1e9:.1f} GB are free. "
            f"{remedy}."
        )


def require_shared_room(size: int, ranks: int, work: str) -> None:
    """Fail unless shared arrays of `size` bytes fit in the temporary folder, or else in each rank's memory."""
    folder = tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        remedy = f"Set TMPDIR to a local disk with {size / 1e9:.1f} GB free; {folder} has {free / 1e9:.1f} GB"
        require_memory(size, ranks, work, remedy)
