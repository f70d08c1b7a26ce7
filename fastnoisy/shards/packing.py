"""Checking the images of one shard, and writing it."""

import hashlib
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastnoisy.shards.fingerprints import DTYPE, LENGTH, Matcher, fingerprints_of
from fastnoisy.shards.format import ABSENT, digest_of, fingerprint_rows
from fastnoisy.shards.images import StoredImage, UnusableImageError, prepare_image
from fastnoisy.shards.noise import Noise, thumbnail
from fastnoisy.shards.receipts import PLACE_COLUMNS, Receipt, Task, read_receipt, receipt_name, write_receipt
from fastnoisy.shards.sources.listing import Listing
from fastnoisy.shards.tar_writing import HEADER_BYTES, add_member, end_tar
from fastnoisy.storage.files import atomic, file_entry
from fastnoisy.storage.spilling import as_array, take_cells
from fastnoisy.storage.urls import Place

_CONNECTIONS = 16
_CHUNK_IMAGES, _CHUNK_BYTES = 256, 2**24
"""Images are fingerprinted together, to spread NumPy's overhead, as far as memory allows."""


class HeldOut:
    """The images of val and test, which must stay out of the training shards."""

    def __init__(self, digests: np.ndarray, fingerprints: pa.ChunkedArray) -> None:
        self._digests, firsts = np.unique(digests, return_index=True)
        self._matcher = Matcher(fingerprint_rows(take_cells(fingerprints, firsts)))
        self.stamp = digest_of(self._digests.tobytes())

    def twins(self, digests: list[int], fingerprints: np.ndarray) -> dict[int, int]:
        """Return the digests that have a copy here, each with that of the copy."""
        near = {digests[row]: int(self._digests[twin]) for row, twin in self._matcher.matches(fingerprints).tolist()}
        return near | {digests[row]: digests[row] for row in _find(self._digests, digests)[0].tolist()}


def _find(known: np.ndarray, digests: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the digests that are among the sorted `known`, and their places there."""
    wanted = np.array(digests, np.int64)
    places = known.searchsorted(wanted)
    rows = np.flatnonzero(places < known.searchsorted(wanted, "right"))
    return rows, places[rows]


class Survey:
    """What a survey found, so that an image which is stored as it came need not be decoded a second time."""

    def __init__(self, samples: pa.Table) -> None:
        self._digests, self._firsts = np.unique(as_array(samples["digest"]), return_index=True)
        self._widths = as_array(samples["width"])[self._firsts]
        self._heights = as_array(samples["height"])[self._firsts]
        self._fingerprints = samples["fingerprint"]

    def recall(self, encoded: bytes) -> StoredImage | None:
        """Return the image, without its miniature, if these very bytes were found fit to store."""
        digest = digest_of(encoded)
        place = int(self._digests.searchsorted(digest))
        if place == len(self._digests) or self._digests[place] != digest:
            return None
        extension = "png" if encoded.startswith(b"\x89PNG") else "jpg"
        return StoredImage(encoded, extension, int(self._widths[place]), int(self._heights[place]))

    def fill_in(self, digests: list[int], fingerprints: np.ndarray) -> None:
        rows, places = _find(self._digests, digests)
        if len(rows):
            fingerprints[rows] = fingerprint_rows(take_cells(self._fingerprints, self._firsts[places]))


class _Checked(NamedTuple):
    image: StoredImage
    digest: int
    fingerprint: np.ndarray
    twin: int | None


@dataclass(frozen=True)
class Packer:
    listing: Listing
    folder: Place
    max_side: int | None
    noise: Noise | None
    first_row: int
    """The rows of earlier sources. A sample's name in its tar, and its noise, follow from its row."""
    known: np.ndarray
    """For each row, the digest that the data set already has under its key, or 0."""
    finished: frozenset[str]
    """The names of the files that an interrupted job left."""
    held_out: HeldOut | None = None
    threads: int = 1
    stores: bool = True
    """If not, this is a survey: it writes a receipt with the usable images' digests and fingerprints, and no tar."""
    survey: Survey | None = None

    def __call__(self, task: Task) -> None:
        keys = take_cells(self.listing.keys, task.rows).to_pylist()
        places = self.listing.place[task.rows].tolist()
        stamps = list(map(self.listing.origin.stamp, keys, places))
        stamp = hashlib.sha256(repr((keys, stamps, self.held_out and self.held_out.stamp)).encode()).hexdigest()
        if receipt_name(task) in self.finished:
            old = read_receipt(self.folder, task)
            if old.stamp == stamp and (old.entry is None or task.name in self.finished):
                return
            (self.folder / receipt_name(task)).unlink()
        with warnings.catch_warnings(action="ignore"):  # Pillow's, about odd metadata
            receipt = (self._pack if self.stores else self._survey)(task, keys, places, stamp)
        write_receipt(self.folder, task, receipt)

    def _survey(self, task: Task, keys: list[str], places: list[int], stamp: str) -> Receipt:
        found: list[tuple[int, ...]] = []
        fingerprints = np.empty((len(keys), LENGTH), DTYPE)
        wanted = list(zip(keys, places, self.known[task.rows].tolist(), strict=True))
        for row, checked in zip(task.rows.tolist(), self._checked(wanted), strict=True):
            if isinstance(checked, _Checked):
                fingerprints[len(found)] = checked.fingerprint
                found.append((row, 0, 0, checked.image.width, checked.image.height, checked.digest, ABSENT))
        table = np.array(found, np.int64).reshape(-1, len(PLACE_COLUMNS))
        return Receipt(table, fingerprints[: len(found)], None, [], [], stamp)

    def _pack(self, task: Task, keys: list[str], places: list[int], stamp: str) -> Receipt:
        stored: list[tuple[int, ...]] = []
        quarantined = []
        leaked = []
        known = self.known[task.rows].tolist()
        labels = self._labels(task.rows)
        fingerprints = np.empty((len(keys), LENGTH), DTYPE)
        written = 0  # asking the file would be a system call
        with atomic(self.folder / task.name) as temporary:
            with temporary.open("wb", buffering=2**20) as file:
                images = self._checked(list(zip(keys, places, known, strict=True)))
                samples = zip(task.rows.tolist(), keys, labels, images, strict=True)
                for row, key, (given, label), checked in samples:
                    if isinstance(checked, str):
                        quarantined.append((key, checked))
                    elif checked and checked.twin is not None:
                        leaked.append((key, checked.twin))
                    elif checked:
                        image, digest, fingerprints[len(stored)], _ = checked
                        if self.noise and self.noise.kind == "instance" and given >= 0:
                            at = np.array([self.first_row + row])
                            given = label = self.noise.corrupt(np.array([label]), at, thumbnail(image.encoded)[None])[0]
                        name = b"%09d" % (self.first_row + row)
                        written += add_member(file, name + b".cls", b"%d" % label)
                        offset = written + HEADER_BYTES
                        written += add_member(file, name + b"." + image.extension.encode(), image.encoded)
                        stored.append((row, offset, len(image.encoded), image.width, image.height, digest, given))
                end_tar(file)
            entry = file_entry(task.name, temporary)
        if not stored:
            (self.folder / task.name).unlink()
        table = np.array(stored, np.int64).reshape(-1, len(PLACE_COLUMNS))
        return Receipt(table, fingerprints[: len(stored)], entry if stored else None, quarantined, leaked, stamp)

    def _labels(self, rows: np.ndarray) -> list[tuple[int, int]]:
        """Return each row's given label, and the one for its tar. Instance noise starts from the truth."""
        given, verified = self.listing.given[rows], self.listing.verified[rows]
        if self.noise and self.noise.kind != "instance":
            has_class = given >= 0
            given[has_class] = self.noise.corrupt(given[has_class], self.first_row + rows[has_class])
        in_tar = np.maximum(np.where(given != ABSENT, given, verified), ABSENT)
        return list(zip(given.tolist(), in_tar.tolist(), strict=True))

    def _checked(self, wanted: list[tuple[str, int, int]]) -> Iterator[_Checked | str | None]:
        for chunk in self._chunks(wanted):
            images = [image for image in chunk if isinstance(image, StoredImage)]
            digests = [digest_of(image.encoded) for image in images]
            fingerprints = fingerprints_of([image.miniature for image in images])
            if self.survey:
                self.survey.fill_in(digests, fingerprints)
            twins = self.held_out.twins(digests, fingerprints) if self.held_out else {}
            checked = map(_Checked, images, digests, fingerprints, map(twins.get, digests))
            yield from [next(checked) if isinstance(image, StoredImage) else image for image in chunk]

    def _chunks(self, wanted: list[tuple[str, int, int]]) -> Iterator[list[StoredImage | str | None]]:
        threads = max(self.threads, _CONNECTIONS if self.listing.origin.is_remote else 1)
        chunk: list[StoredImage | str | None] = []
        size = 0
        with ThreadPoolExecutor(threads) if threads > 1 else nullcontext() as pool:
            for start in range(0, len(wanted), 16 * threads):  # which bounds the images in memory
                images = list((pool.map if pool else map)(self.read_new, wanted[start : start + 16 * threads]))
                chunk += images
                size += sum(len(image.encoded) for image in images if isinstance(image, StoredImage))
                if len(chunk) >= _CHUNK_IMAGES or size >= _CHUNK_BYTES:
                    yield chunk
                    chunk = []
                    size = 0
        yield chunk

    def read_new(self, wanted: tuple[str, int, int]) -> StoredImage | str | None:
        """Return the image, the reason for its quarantine, or None if the data set has it under this key."""
        key, place, known = wanted
        try:
            encoded = self.listing.origin.read(key, place)
            if known and digest_of(encoded) == known:
                return None
            recalled = self.survey.recall(encoded) if self.survey else None
            image = recalled or prepare_image(encoded, self.max_side, for_shard=True)
        except UnusableImageError as error:
            return str(error)
        if not known:
            return image
        is_same = digest_of(image.encoded) == known
        return None if is_same else "the data set has another image under this path; use --key-prefix"
