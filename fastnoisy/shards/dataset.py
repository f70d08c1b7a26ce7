"""Reading a sharded data set."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards import source_columns
from fastnoisy.shards.fingerprints import fingerprints_of
from fastnoisy.shards.format import (
    ABSENT,
    JOINED_GROUP_COLUMN,
    JUNK_COLUMN,
    LEFT_OUT,
    SPLITS,
    TRAIN,
    VAL,
    digest_of,
    fingerprint_rows,
    read_manifest,
)
from fastnoisy.shards.images import prepare_image
from fastnoisy.shards.labelling import Labelling
from fastnoisy.shards.labels import Labels
from fastnoisy.shards.readers import LocalReader, RemoteReader
from fastnoisy.storage.files import entries, local_copy, sha256
from fastnoisy.storage.urls import PathLike, Url, concurrently, locate

_RESTORE = "Restore it from a copy, or shard the source again."
_WORTH_DOWNLOADING = 0.25
"""The share of a shard's samples from which it is fetched whole."""
_BLOCK = 256
_ROWS_AT_ONCE = 65_536
"""Of fingerprints: 8 MB."""


class Dataset:
    """The index of a data set, in arrays by dense id, and its images' bytes. It never loads the oracle labels."""

    def __init__(self, folder: PathLike, label_version: int | None = None) -> None:
        self.folder = locate(folder)
        self.manifest = manifest = read_manifest(self.folder)
        self.check_files([manifest["index"], *manifest["shards"]], checksums=False)
        self.reader: LocalReader | RemoteReader
        if isinstance(self.folder, Url):
            self.reader = RemoteReader(self.folder, manifest["shards"])
        else:
            self.reader = LocalReader(self.folder, manifest["shards"])
            self.check_files([manifest["index"]], checksums=True)
        with self._index() as index:
            self.shard, self.offset, self.length, self.width, self.height = (
                _read_column(index, name, _narrowest(index, name))
                for name in ("shard", "offset", "length", "width", "height")
            )
            self._checks = _read_column(index, "digest", np.uint32) if manifest["format_version"] > 1 else None
            self._split, given, verified = (_read_column(index, name) for name in ("split", "given", "verified"))
            self._stored_columns: list[str] = index.schema_arrow.names
            has_junk = JUNK_COLUMN in self._stored_columns
            junk = _read_column(index, JUNK_COLUMN) if has_junk else np.zeros(len(given), bool)
        self.labelling = Labelling(
            self.folder, manifest, label_version, self._split, Labels(given, verified, junk=junk)
        )
        self.label_version = self.labelling.number
        self.classes = self.labelling.classes
        """The label version's classes, which `labels` numbers. The index's own are in the manifest."""
        self.has_fingerprints: bool = manifest["format_version"] > 2
        self.has_user_groups = JOINED_GROUP_COLUMN in self._stored_columns
        self.labels = self._with_groups(replace(self.labelling.labels, holds_out_by_id=not self.has_fingerprints))
        self.sizes: list[int] = manifest.get("sizes", [len(given)])
        """How many samples there were after each call of `shard`."""

    def __len__(self) -> int:
        return len(self.shard)

    def _with_groups(self, labels: Labels) -> Labels:
        return replace(
            labels, read_copies=partial(getattr, self, "copies"), read_groups=partial(getattr, self, "groups")
        )

    @property
    def is_remote(self) -> bool:
        return isinstance(self.folder, Url)

    @cached_property
    def digests(self) -> np.ndarray:
        """A number for each id, which is equal where the stored bytes are."""
        if self.manifest["format_version"] > 1:
            return self.column("digest")
        return self._from_images(
            lambda images: np.array([digest_of(image.data) for image in images], np.int64), np.arange(len(self))
        )

    @cached_property
    def copies(self) -> np.ndarray:
        """A number for each id, which the copies of an image share. Before format version 3, only exact ones do."""
        return self.column("group") if self.has_fingerprints else self.digests

    @cached_property
    def groups(self) -> np.ndarray:
        """A number for each id, shared by what must stay on one side: copies, joined with the --group-column."""
        return self.column(JOINED_GROUP_COLUMN) if self.has_user_groups else self.copies

    @cached_property
    def came_verified(self) -> np.ndarray:
        """For each id, whether the source gave it a verified label. A review changes labels, but not this."""
        return self.column("verified") != ABSENT

    def current_class(self, name: str) -> str | None:
        """Return the class that an earlier one has become by merges, or None if it is unknown, junk or emptied."""
        return self.labelling.current_class(name)

    def source_labels(self) -> Labels:
        """Return the labels that the samples came with, before any review, as current classes."""
        return Labels(*(self.labelling.renumber(self.column(name)) for name in ("given", "verified")))

    @property
    def source_columns(self) -> list[str]:
        """The names of the source's columns, other than its paths, labels and splits."""
        return source_columns.column_names(self.manifest)

    def source_column(self, name: str) -> pa.ChunkedArray:
        """Return a column's text for each id. It is null where the cell was empty, or an append lacked the column."""
        return source_columns.read_column(self.folder, self.manifest, name, len(self))

    def image_fingerprints(self) -> np.ndarray:
        """Return a row for each id, for `fingerprints.Matcher`. Before format version 3, this decodes every image."""
        return np.concatenate([rows for _, rows in self.fingerprint_blocks(np.arange(len(self)))])

    def fingerprint_blocks(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the sorted `ids` with their images' fingerprints, a block at a time."""
        if not self.has_fingerprints:
            for block in np.array_split(ids, len(ids) // _ROWS_AT_ONCE + 1):
                yield block, self._from_images(_fingerprints, block)
            return
        with self._index() as index:
            start = 0
            for batch in index.iter_batches(_ROWS_AT_ONCE, columns=["fingerprint"]):
                first, last = np.searchsorted(ids, [start, start + len(batch)])
                if first < last:
                    rows = fingerprint_rows(pa.chunked_array([batch["fingerprint"]]))
                    yield ids[first:last], rows[ids[first:last] - start]
                start += len(batch)

    def _from_images(self, compute: Callable[[Iterator[np.ndarray]], np.ndarray], ids: np.ndarray) -> np.ndarray:
        blocks = np.array_split(ids, len(ids) // _BLOCK + 1)
        return np.concatenate(concurrently(lambda block: compute(map(self.read, block.tolist())), blocks))

    def before_appends(self, size: int, classes: list[str]) -> Iterator["Dataset"]:
        """Yield what the data set may have been at this size. Its fingerprint from then tells which it was.

        The index does not say when a leak left its split, so the second guess puts them all back.
        """
        if size > len(self) or self.classes[: len(classes)] != classes:
            return
        earlier = copy.copy(self)
        for name in ("digests", "copies", "groups", "came_verified", "_fingerprint"):
            vars(earlier).pop(name, None)
        earlier.classes = classes
        earlier.shard = self.shard[:size]
        earlier._split = self._split[:size]
        earlier.manifest = self.manifest | {"shards": self.manifest["shards"][: int(self.shard[size - 1]) + 1]}
        earlier.sizes = [*(count for count in self.sizes if count < size), size]
        earlier.labels = earlier._with_groups(self.labels.first(size))
        yield earlier
        has_left = earlier.column("split") == LEFT_OUT
        dropped = self.labelling.dropped
        has_left[dropped[dropped < size]] = False
        is_val = np.array([shard["name"].startswith("val") for shard in self.manifest["shards"]])
        restored = copy.copy(earlier)
        vars(restored).pop("_fingerprint", None)
        restored._split = earlier._split.copy()
        restored._split[has_left] = np.where(is_val[earlier.shard[has_left]], VAL, TRAIN)
        yield restored

    @contextmanager
    def _index(self) -> Iterator[pq.ParquetFile]:
        with self.reader.open(self.manifest["index"]) as source, pq.ParquetFile(source) as file:
            yield file

    def table(self, *columns: str) -> pa.Table:
        """Return columns of the index as they are stored, without any label version."""
        with self._index() as file:
            return file.read(list(columns) or None)

    def column(self, name: str) -> np.ndarray:
        """Return a numeric column as it is stored, with ABSENT for null."""
        with self._index() as file:
            return _read_column(file, name)[: len(self)]  # an append may have come since the data set was opened

    def split(self, name: str) -> np.ndarray:
        """Return the ids of a split, with its unlabelled and junk samples."""
        if name not in SPLITS:
            raise unknown("split", name, SPLITS)
        return np.flatnonzero(self._split == SPLITS.index(name))

    def labelled(self, split: str, *, with_unlabelled: bool = False) -> np.ndarray:
        """Return the ids of a split's samples that have a class."""
        ids = self.split(split)
        return ids[~self.labels.junk[ids] & (with_unlabelled | ~self.labels.unlabelled[ids])]

    def keys(self, ids: Sequence[int] | np.ndarray | None = None) -> list[str]:
        """Return each sample's path in the source."""
        keys = self.table("key")["key"]
        return (keys if ids is None else keys.take(ids)).to_pylist()

    def fingerprint(self) -> str:
        """Return a digest of all that training depends on: the classes, the images, the splits and the labels."""
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        shards = [shard["sha256"] for shard in self.manifest["shards"]]
        digest = hashlib.sha256(repr((self.classes, shards)).encode())
        columns = [self._split, self.labels.given, self.labels.verified]
        columns += [self.labels.junk] if self.labels.junk.any() else []
        columns += [self.groups] if self.has_user_groups else []
        for column in columns:
            digest.update(np.ascontiguousarray(column).data)
        return digest.hexdigest()

    def expect(self, ids: np.ndarray, sharers: int = 1) -> None:
        """Say which samples this rank is about to read, in order. `sharers` ranks, with one cache, read as many."""
        if isinstance(self.reader, RemoteReader):
            shards, firsts, counts = np.unique(self.shard[ids], return_index=True, return_counts=True)
            is_worth = counts * sharers >= _WORTH_DOWNLOADING * np.bincount(self.shard)[shards]
            self.reader.expect(shards[is_worth][np.argsort(firsts[is_worth])].tolist())

    def read(self, sample: int) -> np.ndarray:
        """Return a sample's encoded image, checked against its digest."""
        place = int(self.shard[sample]), int(self.offset[sample]), int(self.length[sample])
        with suppress(FileNotFoundError):
            if self._is_whole(sample, encoded := self.reader.read(*place)):
                return encoded
            for _ in range(3):  # the damage may be the cache's or the connection's
                if self._is_whole(sample, encoded := self.reader.read_again(*place)):
                    return encoded
        raise FastnoisyError(f"{self.describe(sample)} is damaged or missing. {_RESTORE}")

    def read_many(self, samples: list[int]) -> list[np.ndarray]:
        return concurrently(self.read, samples) if self.is_remote else list(map(self.read, samples))

    def _is_whole(self, sample: int, encoded: np.ndarray) -> bool:
        matches = self._checks is None or digest_of(encoded.data) % 2**32 == self._checks[sample]
        return bool(matches and len(encoded) == self.length[sample])

    def describe(self, sample: int) -> str:
        return f"{self.keys([sample])[0]} in {self.folder / self.manifest['shards'][self.shard[sample]]['name']}"

    def check_files(self, listed: list[dict], *, checksums: bool) -> None:
        """Fail unless the files of these manifest entries are there, with their sizes and perhaps checksums."""
        sizes = entries(self.folder)
        faults = []
        for entry in listed:
            if (size := sizes.get(entry["name"])) is None:
                faults.append(f"{self.folder / entry['name']} is missing")
            elif size != entry["bytes"]:
                faults.append(f"{self.folder / entry['name']} has {size} bytes instead of {entry['bytes']}")
            elif checksums:
                with local_copy(self.folder / entry["name"]) as local:
                    if sha256(local) != entry["sha256"]:
                        faults.append(f"{self.folder / entry['name']} does not match its checksum")
        if faults:
            more = f"; and {len(faults) - 10} more files" if len(faults) > 10 else ""
            raise FastnoisyError(f"The data set is damaged: {'; '.join(faults[:10])}{more}. {_RESTORE}")


def _fingerprints(images: Iterator[np.ndarray]) -> np.ndarray:
    return fingerprints_of([prepare_image(image.tobytes(), for_shard=True).miniature for image in images])


def _narrowest(index: pq.ParquetFile, name: str) -> np.dtype:
    place = index.schema_arrow.get_field_index(name)
    groups = map(index.metadata.row_group, range(index.num_row_groups))
    return np.min_scalar_type(max(group.column(place).statistics.max for group in groups))


def _read_column(index: pq.ParquetFile, name: str, dtype: Any = None) -> np.ndarray:
    """Read a piece at a time, straight into the one array."""
    out = np.empty(index.metadata.num_rows, dtype or str(index.schema_arrow.field(name).type))
    start = 0
    for batch in index.iter_batches(columns=[name], use_threads=False):
        values = batch[name].fill_null(ABSENT) if batch[name].null_count else batch[name]
        out[start : start + len(batch)] = values.to_numpy(zero_copy_only=False)
        start += len(batch)
    return out
