"""The images that a run has trained on or held out, and how they and their copies are found in any data set."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.fingerprints import Matcher
from fastnoisy.shards.format import INDEX_SCHEMA, fingerprint_column, fingerprint_rows
from fastnoisy.shards.grouping import NO_GROUP
from fastnoisy.shards.user_groups import numbered
from fastnoisy.storage.arrays import among, difference
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.urls import Place
from fastnoisy.training.splits import Splits

_SCHEMA = pa.schema([INDEX_SCHEMA.field("digest"), INDEX_SCHEMA.field("fingerprint"), ("trained", pa.bool_())])


class SeenImages(ABC):
    """They come a block at a time, so that memory follows the samples that are scored, and not those trained on."""

    @abstractmethod
    def _digests(self, *, trained: bool) -> Iterator[np.ndarray]:
        """Yield the digests of the images that were trained on, or of those that were held out for val."""

    @abstractmethod
    def _trained_fingerprints(self) -> Iterator[np.ndarray]: ...

    @abstractmethod
    def _are_grouped_in(self, dataset: Dataset) -> bool:
        """Whether the data set has every trained image, in one group with all its copies."""

    def was_held_out(self, dataset: Dataset, ids: np.ndarray) -> np.ndarray:
        return self._has_digest(dataset.digests[ids], trained=False)

    def was_trained_on(self, dataset: Dataset, ids: np.ndarray) -> np.ndarray:
        """Return, for each of the sorted ids, whether the run trained on its image, a copy, or one of its user's group.

        Where such a group still has its images in train, --keep-leaks has put it on two sides, and it stays there.
        """
        if not dataset.has_user_groups:
            return self._has_trained_copy(dataset, ids)
        # The column itself, since `dataset.groups` joins nothing through a sample that has left train as a leak.
        groups = numbered(dataset.source_column(dataset.manifest["settings"]["group_column"]))
        fellows = np.flatnonzero(np.isin(groups, groups[ids]) & (groups != NO_GROUP))
        fellows = difference(fellows, dataset.split("train"))
        asked = np.union1d(ids, fellows)
        trained = asked[self._has_trained_copy(dataset, asked)]
        return np.isin(ids, trained) | np.isin(groups[ids], groups[np.intersect1d(fellows, trained)])

    def _has_trained_copy(self, dataset: Dataset, ids: np.ndarray) -> np.ndarray:
        own = dataset.take("copies", ids)
        related, copies = dataset.members("copies", own)
        is_found = self._has_image(dataset, related)
        if len(ids) and not self._are_grouped_in(dataset):
            matcher = Matcher(np.concatenate([rows for _, rows in dataset.fingerprint_blocks(related)]))
            for rows in self._trained_fingerprints():
                is_found[matcher.matches(rows)[:, 1]] = True
        return np.isin(own, copies[is_found])

    def _has_image(self, dataset: Dataset, ids: np.ndarray) -> np.ndarray:
        """Return which of these whole groups' samples were trained on. One in each such group is enough."""
        return self._has_digest(dataset.take("digests", ids), trained=True)

    def _has_digest(self, digests: np.ndarray, *, trained: bool) -> np.ndarray:
        wanted, places = np.unique(digests, return_inverse=True)
        is_wanted = among(wanted)
        is_found = np.zeros(len(wanted), bool)
        for block in self._digests(trained=trained) if len(wanted) else ():
            is_found[np.searchsorted(wanted, block[is_wanted(block)])] = True
        return is_found[places]


@dataclass(frozen=True)
class Divided(SeenImages):
    """The images of a data set, as a run divides it."""

    dataset: Dataset
    splits: Splits

    def _digests(self, *, trained: bool) -> Iterator[np.ndarray]:
        return self.dataset.blocks_of("digests", self.splits.train if trained else self.splits.val)

    def _has_image(self, dataset: Dataset, ids: np.ndarray) -> np.ndarray:
        if dataset is not self.dataset:
            return super()._has_image(dataset, ids)
        train = self.splits.train  # equal digests share a group, so the ids tell as much, with no pass over train
        return train[np.searchsorted(train, ids).clip(max=len(train) - 1)] == ids

    def _trained_fingerprints(self) -> Iterator[np.ndarray]:
        return (rows for _, rows in self.dataset.fingerprint_blocks(self.splits.train))

    def _are_grouped_in(self, dataset: Dataset) -> bool:
        return grouping_of(dataset) is not None and grouping_of(dataset) == grouping_of(self.dataset)

    def write(self, path: Path, stop: threading.Event | None = None) -> None:
        """Write what `Recorded` reads. Splitting the fingerprints' bytes lets their high ones compress."""
        encodings = {"fingerprint": "BYTE_STREAM_SPLIT"}
        with pq.ParquetWriter(
            path,
            _SCHEMA,
            compression="zstd",
            use_dictionary=False,
            column_encoding=encodings,
            write_page_checksum=True,
        ) as file:
            for ids, is_trained in ((self.splits.train, True), (self.splits.val, False)):
                for _, digests, rows in self.dataset.image_blocks(ids):
                    if stop is not None and stop.is_set():
                        raise CancelledError
                    columns = [digests, fingerprint_column(rows), np.full(len(digests), is_trained)]
                    file.write_table(pa.table(columns, _SCHEMA))


@dataclass(frozen=True)
class Recorded(SeenImages):
    """The list in a run's folder, which outlasts the data set."""

    path: Place
    grouping: str | None
    """`grouping_of` the data set that the run trained on."""

    def _column(self, name: str, *, trained: bool) -> Iterator[pa.ChunkedArray]:
        try:
            with local_copy(self.path) as local, pq.ParquetFile(local, page_checksum_verification=True) as file:
                for number in range(file.num_row_groups):
                    block = file.read_row_group(number, [name, "trained"])
                    yield block[name].filter(block["trained"].to_numpy() == trained)
        except (OSError, pa.ArrowException) as error:
            raise FastnoisyError(
                f"{self.path}, which lists the run's images, cannot be read ({error}). Restore it from a copy, or "
                "repeat the run's `fastnoisy train` command with the file removed."
            ) from error

    def _digests(self, *, trained: bool) -> Iterator[np.ndarray]:
        return (block.to_numpy() for block in self._column("digest", trained=trained))

    def _trained_fingerprints(self) -> Iterator[np.ndarray]:
        return (fingerprint_rows(block) for block in self._column("fingerprint", trained=True) if len(block))

    def _are_grouped_in(self, dataset: Dataset) -> bool:
        return self.grouping is not None and self.grouping == grouping_of(dataset)


def grouping_of(dataset: Dataset) -> str | None:
    """Return a name for the data set's groups, if they hold all its copies. After an append, some may span two."""
    return dataset.manifest["index"]["sha256"] if dataset.has_fingerprints and len(dataset.sizes) == 1 else None
