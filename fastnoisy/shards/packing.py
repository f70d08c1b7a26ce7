"""Writing one shard. A receipt beside it lets a restarted job, or another rank, go on without doing so again."""

import hashlib
import io
import json
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnoisy.shards.fingerprints import DTYPE, LENGTH, Matcher, fingerprints_of
from fastnoisy.shards.format import ABSENT, digest_of
from fastnoisy.shards.images import StoredImage, UnusableImageError, prepare_image
from fastnoisy.shards.noise import Noise, thumbnail
from fastnoisy.shards.sources.listing import Listing
from fastnoisy.shards.tar_writing import HEADER_BYTES, add_member, end_tar
from fastnoisy.storage.files import atomic, file_entry
from fastnoisy.storage.urls import Place

PLACE_COLUMNS = ("row", "offset", "length", "width", "height", "digest", "given")
_CONNECTIONS = 16
_CHUNK_IMAGES, _CHUNK_BYTES = 256, 2**24
"""Images are fingerprinted together, to spread NumPy's overhead, as far as memory allows."""


class Task(NamedTuple):
    name: str
    rows: np.ndarray
    """Of the listing."""


class Receipt(NamedTuple):
    places: np.ndarray
    """PLACE_COLUMNS for each stored sample."""
    fingerprints: np.ndarray
    entry: dict[str, Any] | None
    """The manifest's entry, or None if no image was stored and there is no file."""
    quarantined: list[tuple[str, str]]
    leaked: list[tuple[str, int]]
    """The key of each training image that val or test has too, and the digest that it has there."""
    stamp: str


def receipt_name(task: Task) -> str:
    return f".{task.name}.receipt"


def read_receipt(folder: Place, task: Task) -> Receipt:
    content = io.BytesIO((folder / receipt_name(task)).read_bytes())
    places, fingerprints = (np.load(content, allow_pickle=False) for _ in range(2))
    return Receipt(places, fingerprints, *json.loads(content.read()))


def receipt_column(receipts: list[Receipt], name: str) -> np.ndarray:
    """Return one of PLACE_COLUMNS for all the receipts' samples."""
    return np.concatenate([np.empty(0, np.int64), *(each.places[:, PLACE_COLUMNS.index(name)] for each in receipts)])


class HeldOut:
    """The images of val and test, which must stay out of the training shards."""

    def __init__(self, digests: np.ndarray, fingerprints: np.ndarray) -> None:
        self._digests, firsts = np.unique(digests, return_index=True)
        self._exact = frozenset(self._digests.tolist())
        self._matcher = Matcher(fingerprints[firsts])
        self.stamp = digest_of(self._digests.tobytes())

    def twins(self, digests: list[int], fingerprints: np.ndarray) -> dict[int, int]:
        """Return the digests that have a copy here, each with that of the copy."""
        near = {digests[row]: int(self._digests[twin]) for row, twin in self._matcher.matches(fingerprints).tolist()}
        return near | {digest: digest for digest in self._exact.intersection(digests)}


class Survey:
    """What a survey found, so that an image which is stored as it came need not be decoded a second time."""

    def __init__(self, receipts: list[Receipt]) -> None:
        self._digests, firsts = np.unique(receipt_column(receipts, "digest"), return_index=True)
        self._widths = receipt_column(receipts, "width")[firsts]
        self._heights = receipt_column(receipts, "height")[firsts]
        self._fingerprints = np.concatenate([receipt.fingerprints for receipt in receipts])[firsts]

    def _place(self, digest: int) -> int | None:
        place = int(self._digests.searchsorted(digest))
        return place if place < len(self._digests) and self._digests[place] == digest else None

    def recall(self, encoded: bytes) -> StoredImage | None:
        """Return the image, without its miniature, if these very bytes were found fit to store."""
        if (place := self._place(digest_of(encoded))) is None:
            return None
        extension = "png" if encoded.startswith(b"\x89PNG") else "jpg"
        return StoredImage(encoded, extension, int(self._widths[place]), int(self._heights[place]))

    def fill_in(self, digests: list[int], fingerprints: np.ndarray) -> None:
        for row, place in enumerate(map(self._place, digests)):
            if place is not None:
                fingerprints[row] = self._fingerprints[place]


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
        keys = self.listing.keys.take(task.rows).to_pylist()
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
        with atomic(self.folder / receipt_name(task)) as temporary, temporary.open("wb") as file:
            np.save(file, receipt.places)
            np.save(file, receipt.fingerprints)
            file.write(json.dumps(receipt[2:]).encode())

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
