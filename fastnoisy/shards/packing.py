"""Writing tars in worker processes, one shard to a task."""

import io
import multiprocessing
import sys
import tarfile
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import numpy as np
from webdataset import TarWriter

from fastnoisy.console import progress_bar
from fastnoisy.errors import FastnoisyError
from fastnoisy.files import atomic, sha256
from fastnoisy.shards.images import UnusableImageError, prepare_image
from fastnoisy.shards.sources.listing import Listing

PLACE_COLUMNS = ("row", "offset", "length", "width", "height")


@dataclass(frozen=True)
class PackedShard:
    entry: dict[str, str | int] | None
    """The manifest's entry, or None if no image was usable and there is no file."""
    places: np.ndarray
    """PLACE_COLUMNS for each stored sample."""
    quarantined: list[tuple[str, str]]


@dataclass(frozen=True)
class _Job:
    listing: Listing
    max_side: int | None
    done: Synchronized


_job: _Job


def _start_worker(job: _Job) -> None:
    global _job
    _job = job


def file_entry(path: Path) -> dict[str, str | int]:
    return {"name": path.name, "bytes": path.stat().st_size, "sha256": sha256(path)}


def _pack(path: Path, rows: np.ndarray) -> PackedShard:
    listing, places, quarantined = _job.listing, [], []
    with (
        atomic(path) as temporary,
        temporary.open("wb", buffering=128 * io.DEFAULT_BUFFER_SIZE) as file,
        TarWriter(file, encoder=False, mtime=0) as tar,
    ):
        for row in rows.tolist():
            try:
                image = prepare_image(listing.root / listing.keys[row], _job.max_side)
            except UnusableImageError as error:
                quarantined.append((listing.keys[row], str(error)))
            else:
                label = listing.given[row] if listing.given[row] >= 0 else listing.verified[row]
                # Members are written in the order of their names, so the image ends the sample.
                tar.write({"__key__": f"{row:09d}", "cls": b"%d" % label, image.extension: image.encoded})
                length = len(image.encoded)
                offset = tar.tarstream.offset - length - -length % tarfile.BLOCKSIZE
                places.append((row, offset, length, image.width, image.height))
            with _job.done.get_lock():
                _job.done.value += 1
    if not places:
        path.unlink()
    table = np.array(places, np.int64).reshape(-1, len(PLACE_COLUMNS))
    return PackedShard(file_entry(path) if places else None, table, quarantined)


def pack_shards(
    listing: Listing, tasks: dict[Path, np.ndarray], max_side: int | None, workers: int
) -> list[PackedShard]:
    """Write each path's rows of the listing as one tar."""
    # Forked workers inherit the listing, and start without importing the user's script again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    job = _Job(listing, max_side, context.Value("q", 0))  # type: ignore[arg-type,unused-ignore]
    pool = ProcessPoolExecutor(min(workers, len(tasks)), context, _start_worker, (job,))
    try:
        futures = [pool.submit(_pack, path, rows) for path, rows in tasks.items()]
        with progress_bar() as bar:
            task, pending = bar.add_task("Sharding", total=len(listing.keys), note=""), set(futures)
            while pending:
                finished, pending = wait(pending, timeout=0.25, return_when=FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                bar.update(task, completed=job.done.get_obj().value)
        return [future.result() for future in futures]
    except BrokenProcessPool as error:
        raise FastnoisyError("A worker was killed, perhaps for lack of memory. Try fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)
