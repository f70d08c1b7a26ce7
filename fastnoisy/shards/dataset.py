"""Reading a sharded data set."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Literal

import numpy as np
import pyarrow as pa

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards import source_columns
from fastnoisy.shards.checking import RESTORE, check_files
from fastnoisy.shards.fingerprints import fingerprints_of
from fastnoisy.shards.format import (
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
from fastnoisy.shards.index_reading import Index
from fastnoisy.shards.labelling import Labelling
from fastnoisy.shards.labels import Labels
from fastnoisy.shards.readers import LocalReader, RemoteReader
from fastnoisy.storage.arrays import among, blocks, ids_where
from fastnoisy.storage.urls import PathLike, Url, concurrently, locate

_WORTH_DOWNLOADING = 0.25
"""The share of a shard's samples from which it is fetched whole."""
_BLOCK = 256
_LARGEST_CHECKED_WHOLE = 2**27
"""Bytes of an index. Of a larger one, only the footer and the pages that are read are checked, if it allows that."""
_PLACES = ("shard", "offset", "length", "width", "height")

Hashes = Literal["digests", "copies", "groups"]
Test = Callable[[slice | np.ndarray], np.ndarray]
"""Says of each of some ids, or of a block of them, whether it passes."""


class Dataset:
    """The index of a data set, in arrays by dense id, and its images' bytes. It never loads the oracle labels."""

    def __init__(self, folder: PathLike, label_version: int | None = None) -> None:
        self.folder = locate(folder)
        self.manifest = manifest = read_manifest(self.folder)
        check_files(self.folder, [manifest["index"], *manifest["shards"]], checksums=False)
        self.reader: LocalReader | RemoteReader
        if isinstance(self.folder, Url):
            self.reader = RemoteReader(self.folder, manifest["shards"])
        else:
            self.reader = LocalReader(self.folder, manifest["shards"])
            if "footer_sha256" not in manifest["index"] or manifest["index"]["bytes"] <= _LARGEST_CHECKED_WHOLE:
                check_files(self.folder, [manifest["index"]], checksums=True)
        self._index = index = Index(self.folder, manifest["index"], self.reader)
        has_digests = manifest["format_version"] > 1
        records = index.records(_PLACES, ["digest"] if has_digests else [])
        self.shard, self.offset, self.length, self.width, self.height = (records[name] for name in _PLACES)
        self._checks = records["digest"] if has_digests else None
        self._split, given, verified = (index.column(name) for name in ("split", "given", "verified"))
        junk = index.column(JUNK_COLUMN) if JUNK_COLUMN in index.names else np.zeros(len(given), bool)
        self.labelling = Labelling(
            self.folder, manifest, label_version, self._split, Labels(given, verified, junk=junk)
        )
        self.label_version = self.labelling.number
        self.classes = self.labelling.classes
        """The label version's classes, which `labels` numbers. The index's own are in the manifest."""
        self.has_fingerprints: bool = manifest["format_version"] > 2
        self.has_user_groups = JOINED_GROUP_COLUMN in index.names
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
        if name := self._stored_as("digests"):
            return self.column(name)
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
        return self._index.is_set("verified")[: len(self)]

    @cached_property
    def shard_starts(self) -> np.ndarray:
        """Each shard's first id, and then the number of ids. A shard's ids are consecutive."""
        return np.concatenate([[0], self._index.shard_sizes(len(self.manifest["shards"]), len(self)).cumsum()])

    def _stored_as(self, kind: Hashes) -> str | None:
        """Return the index's column for `digests`, `copies` or `groups`. Format version 1 has none."""
        if kind == "groups" and self.has_user_groups:
            return JOINED_GROUP_COLUMN
        if kind != "digests" and self.has_fingerprints:
            return "group"
        return "digest" if self.manifest["format_version"] > 1 else None

    def scan(self, kind: Hashes) -> Iterator[tuple[int, np.ndarray]]:
        """Yield `digests`, `copies` or `groups` in blocks, each with its first id, without holding the whole."""
        name = self._stored_as(kind)
        return self._index.scan(name, len(self)) if name else iter([(0, self.digests)])

    def blocks_of(self, kind: Hashes, ids: np.ndarray) -> Iterator[np.ndarray]:
        """Yield them for the sorted `ids`, likewise."""
        if (name := self._stored_as(kind)) is None:
            return iter([self.digests[ids]])
        return (rows[name].to_numpy() for _, rows in self._index.rows_of(ids, [name]))

    def take(self, kind: Hashes, ids: np.ndarray) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *self.blocks_of(kind, ids)])

    def members(self, kind: Hashes, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids that have one of these numbers, and the number of each."""
        is_wanted = among(numbers)
        ids = []
        found = []
        for start, block in self.scan(kind):
            places = np.flatnonzero(is_wanted(block))
            ids.append(start + places)
            found.append(block[places])
        return np.concatenate(ids), np.concatenate(found)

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
        return ((block, rows) for block, _, rows in self.image_blocks(ids))

    def image_blocks(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the sorted `ids` with their digests and their fingerprints, a block at a time."""
        if self.has_fingerprints:
            for block, rows in self._index.rows_of(ids, ["digest", "fingerprint"]):
                yield block, rows["digest"].to_numpy(), fingerprint_rows(pa.chunked_array([rows["fingerprint"]]))
        else:
            for part in blocks(len(ids)):
                yield ids[part], self.digests[ids[part]], self._from_images(_fingerprints, ids[part])

    def _from_images(self, compute: Callable[[Iterator[np.ndarray]], np.ndarray], ids: np.ndarray) -> np.ndarray:
        parts = np.array_split(ids, len(ids) // _BLOCK + 1)
        return np.concatenate(concurrently(lambda block: compute(map(self.read, block.tolist())), parts))

    def before_appends(self, size: int, classes: list[str]) -> Iterator["Dataset"]:
        """Yield what the data set may have been at this size. Its fingerprint from then tells which it was.

        The index does not say when a leak left its split, so the second guess puts them all back.
        """
        if size > len(self) or self.classes[: len(classes)] != classes:
            return
        earlier = copy.copy(self)
        for name in ("digests", "copies", "groups", "came_verified", "shard_starts", "_fingerprint"):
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

    def table(self, *columns: str) -> pa.Table:
        """Return columns of the index as they are stored, without any label version."""
        return self._index.table(columns)

    def column(self, name: str) -> np.ndarray:
        """Return a numeric column as it is stored, with ABSENT for null."""
        return self._index.column(name)[: len(self)]  # an append may have come since the data set was opened

    def split(self, name: str) -> np.ndarray:
        """Return the ids of a split, with its unlabelled and junk samples."""
        return ids_where(len(self), self.is_in(name))

    def labelled(self, split: str, *, with_unlabelled: bool = False) -> np.ndarray:
        """Return the ids of a split's samples that have a class."""
        return ids_where(len(self), self.is_labelled(split, with_unlabelled=with_unlabelled))

    def is_in(self, split: str) -> Test:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        return lambda rows: self._split[rows] == SPLITS.index(split)

    def is_labelled(self, split: str, *, with_unlabelled: bool = False) -> Test:
        is_in = self.is_in(split)
        labels = self.labels
        return lambda rows: is_in(rows) & ~labels.junk[rows] & (with_unlabelled | ~labels.unlabelled[rows])

    def keys(self, ids: Sequence[int] | np.ndarray | None = None) -> list[str]:
        """Return each sample's path in the source."""
        if ids is None:
            return self.table("key")["key"].to_pylist()
        wanted, places = np.unique(np.asarray(ids, np.int64), return_inverse=True)
        keys = [key for _, rows in self._index.rows_of(wanted, ["key"]) for key in rows["key"].to_pylist()]
        return [keys[place] for place in places.tolist()]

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

    def expect(self, ids: np.ndarray, sharers: float = 1) -> None:
        """Say which samples this rank is about to read, in order. `sharers` ranks, with one cache, read as many."""
        if isinstance(self.reader, RemoteReader):
            shards, firsts, counts = np.unique(self.shard[ids], return_index=True, return_counts=True)
            is_worth = counts * sharers >= _WORTH_DOWNLOADING * np.diff(self.shard_starts)[shards]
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
        raise FastnoisyError(f"{self.describe(sample)} is damaged or missing. {RESTORE}")

    def read_many(self, samples: list[int]) -> list[np.ndarray]:
        return concurrently(self.read, samples) if self.is_remote else list(map(self.read, samples))

    def _is_whole(self, sample: int, encoded: np.ndarray) -> bool:
        matches = self._checks is None or digest_of(encoded.data) % 2**32 == self._checks[sample]
        return bool(matches and len(encoded) == self.length[sample])

    def describe(self, sample: int) -> str:
        return f"{self.keys([sample])[0]} in {self.folder / self.manifest['shards'][self.shard[sample]]['name']}"


def _fingerprints(images: Iterator[np.ndarray]) -> np.ndarray:
    return fingerprints_of([prepare_image(image.tobytes(), for_shard=True).miniature for image in images])
