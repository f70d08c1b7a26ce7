"""One encoder's features on this node: Arrow files of image digests and fp16 rows, written once and then mapped."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.download_cache import cache_folder
from fastnoisy.storage.files import atomic

_NAME = re.compile(r"[0-9a-f]{32}\.arrow")
NOT_STORED = -1


class Parts:
    def __init__(self, key: str) -> None:
        self.folder = cache_folder() / "features" / key

    def add(self, digests: np.ndarray, rows: np.ndarray) -> None:
        """Write a part. Its digests name it, so nodes that share a cache write one file between them."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        features = pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), rows.shape[1])
        batch = pa.record_batch([pa.array(digests), features], ["digest", "features"])
        path = self.folder / f"{hashlib.sha256(digests.tobytes()).hexdigest()[:32]}.arrow"
        with atomic(path) as temporary, pa.ipc.new_file(str(temporary), batch.schema) as file:
            file.write_batch(batch)

    def paths(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*.arrow") if _NAME.fullmatch(path.name))

    def state_of(self, paths: list[Path]) -> str:
        """Return a digest that changes when one of these parts is written again, as a damaged one is."""
        stamps = []
        for path in paths:
            stamps.append(str(path))
            with suppress(FileNotFoundError):
                stamps.append(str(path.stat().st_mtime_ns))
        return hashlib.sha256(repr(stamps).encode()).hexdigest()

    def find(self, digests: np.ndarray, paths: list[Path] | None = None) -> tuple[list[Path], np.ndarray, np.ndarray]:
        """Return the parts, and for each of the sorted digests its part's number or NOT_STORED, and its row there.

        A damaged part counts as absent, so its images are computed again.
        """
        paths = self.paths() if paths is None else paths
        parts = np.full(len(digests), NOT_STORED, np.int32)
        rows = np.zeros(len(digests), np.int32)
        for number, path in enumerate(paths if len(digests) else ()):
            with suppress(FastnoisyError):
                stored, _ = read_part(path)
                places = np.searchsorted(digests, stored).clip(max=len(digests) - 1)
                wanted = np.flatnonzero(digests[places] == stored)
                parts[places[wanted]] = number
                rows[places[wanted]] = wanted
        return paths, parts, rows


def read_part(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return a part's digests and features, as views of the mapped file."""
    try:
        with pa.memory_map(str(path)) as mapped:
            batch = pa.ipc.open_file(mapped).get_batch(0)
    except (OSError, pa.ArrowException) as error:
        raise FastnoisyError(
            f"The stored features in {path} cannot be read ({error}). Repeat the command to compute them again."
        ) from error
    return batch["digest"].to_numpy(), batch["features"].flatten().to_numpy().reshape(len(batch), -1)
