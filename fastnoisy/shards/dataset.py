"""Reading a sharded data set."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.files import PathLike, sha256
from fastnoisy.shards.format import ABSENT, INDEX, SPLITS, read_manifest
from fastnoisy.shards.labels import Labels

_RESTORE = "Restore it from a copy, or shard the source again."


def read_column(folder: Path, name: str) -> np.ndarray:
    """Return a numeric column of the index, with ABSENT for null."""
    return pq.read_table(folder / INDEX, columns=[name])[name].fill_null(ABSENT).to_numpy()


class Dataset:
    """The index of a data set, in arrays by dense id, and its images' bytes. It never loads the oracle labels."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self.manifest = read_manifest(self.folder)
        self.classes: list[str] = self.manifest["classes"]
        self.check_files([self.manifest["index"]], checksums=True)
        self.check_files(self.manifest["shards"], checksums=False)
        self.shard, self.offset, self.length, self.width, self.height, self._split, given, verified = (
            read_column(self.folder, name)
            for name in ("shard", "offset", "length", "width", "height", "split", "given", "verified")
        )
        self.labels = Labels(given, verified)
        self._paths = [str(self.folder / shard["name"]) for shard in self.manifest["shards"]]

    def __len__(self) -> int:
        return len(self.shard)

    def split(self, name: str) -> np.ndarray:
        """Return the ids of a split."""
        if name not in SPLITS:
            raise unknown("split", name, SPLITS)
        return np.flatnonzero(self._split == SPLITS.index(name))

    def keys(self) -> list[str]:
        """Return each sample's path in the source."""
        return pq.read_table(self.folder / INDEX, columns=["key"])["key"].to_pylist()

    def fingerprint(self) -> str:
        """Return a digest of all that training depends on: the classes, the images, the splits and the labels."""
        digest = hashlib.sha256(repr((self.classes, [shard["sha256"] for shard in self.manifest["shards"]])).encode())
        for column in (self._split, self.labels.given, self.labels.verified):
            digest.update(np.ascontiguousarray(column).data)
        return digest.hexdigest()

    def read(self, sample: int) -> np.ndarray:
        """Return a sample's encoded image.

        The shard is opened for each read. That costs microseconds, and unlike a mapping of every shard it neither
        runs into the limit on open files nor grows the resident set.
        """
        path, encoded = self._paths[self.shard[sample]], np.empty(self.length[sample], np.uint8)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            count = os.preadv(descriptor, [encoded.data], self.offset[sample])
        finally:
            os.close(descriptor)
        if count != len(encoded):
            raise FastnoisyError(f"{path} is cut short. {_RESTORE}")
        return encoded

    def check_files(self, entries: list[dict], *, checksums: bool) -> None:
        """Fail unless the files of these manifest entries are there, with their sizes and perhaps checksums."""
        faults = []
        for entry in entries:
            path = self.folder / entry["name"]
            if not path.is_file():
                faults.append(f"{path} is missing")
            elif path.stat().st_size != entry["bytes"]:
                faults.append(f"{path} has {path.stat().st_size} bytes instead of {entry['bytes']}")
            elif checksums and sha256(path) != entry["sha256"]:
                faults.append(f"{path} does not match its checksum")
        if faults:
            more = f"; and {len(faults) - 10} more files" if len(faults) > 10 else ""
            raise FastnoisyError(f"The data set is damaged: {'; '.join(faults[:10])}{more}. {_RESTORE}")
