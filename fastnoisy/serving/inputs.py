"""The images that a path names, for `predict`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import MANIFEST
from fastnoisy.shards.images import UnusableImageError
from fastnoisy.shards.sources import expand_tars, read_source, web_tars
from fastnoisy.shards.sources.archive_folders import open_folder
from fastnoisy.shards.sources.archives import list_archive
from fastnoisy.shards.sources.listing import Columns, class_name, key_of
from fastnoisy.shards.sources.names import ARCHIVE_ENDINGS, TABLE_ENDINGS
from fastnoisy.shards.sources.origins import NOWHERE, Files, Origin
from fastnoisy.shards.sources.walking import find_images
from fastnoisy.storage.table_reading import read_records
from fastnoisy.storage.text_table import NoKeyColumnError
from fastnoisy.storage.urls import Place


class Item(NamedTuple):
    """An image, with the origin, key and place by which it is read."""

    path: str
    given: str | None
    origin: Origin
    key: str = ""
    place: int = NOWHERE

    def read(self) -> bytes:
        return self.origin.read(self.key, self.place)

    def stamp(self) -> object:
        """Return something cheap that changes when the image does, or None if only its bytes can tell."""
        if self.origin.is_remote and not isinstance(self.origin, _Samples):
            return None
        return self.origin.stamp(self.key, self.place)


@dataclass(frozen=True, eq=False)
class _Samples:
    """A data set as an origin. A place is a sample's id."""

    dataset: Dataset

    @property
    def is_remote(self) -> bool:
        return self.dataset.is_remote

    def read(self, key: str, place: int) -> bytes:
        return self.dataset.read(place).tobytes()

    def stamp(self, key: str, place: int) -> object:
        shard = self.dataset.manifest["shards"][self.dataset.shard[place]]
        return shard["sha256"], int(self.dataset.offset[place])


@dataclass(frozen=True)
class _Damage:
    """The unreadable end of a tar."""

    reason: str
    is_remote = False

    def read(self, key: str, place: int) -> bytes:
        raise UnusableImageError(self.reason)

    def stamp(self, key: str, place: int) -> object:
        return self.reason


def expect(items: Iterable[Item]) -> None:
    """Say which items this rank is about to read, so that their shards are downloaded ahead."""
    ids = defaultdict(list)
    for item in items:
        if isinstance(item.origin, _Samples) and item.origin.is_remote:
            ids[item.origin].append(item.place)
    for origin, own in ids.items():
        origin.dataset.expect(np.array(own))


def list_inputs(place: Place) -> list[Item]:
    """A given label comes from a data set or from a table's `label` column, and never from a folder's name."""
    if place.is_dir():
        if (place / MANIFEST).is_file():
            return _data_set(Dataset(place))
        files = Files(place)
        items = [Item(name, None, files, name) for name in find_images(place)]
        if not (items := items + [item for tar in web_tars.find_tars(place) for item in _tar(tar)]):
            raise FastnoisyError(f"{place} has no images in it.")
        return items
    name = place.name.casefold()
    if name.endswith(ARCHIVE_ENDINGS) and not name.endswith(".tar") and place.is_file():
        return _archive(place)
    if name.endswith(web_tars.TAR_ENDINGS):
        return [item for tar in expand_tars(place) for item in _tar(tar)]
    if not place.is_file():
        raise FastnoisyError(f"{place} does not exist. Name images, folders, archives, a table or a data set.")
    if name.endswith(TABLE_ENDINGS):
        return _table(place)
    return [Item(str(place), None, Files(place.parent), place.name)]


def _archive(place: Place) -> list[Item]:
    folder = open_folder(place)
    files = Files(folder)
    items = [Item(f"{place.name}/{name}", None, files, name) for name in find_images(folder)]
    if not items:
        raise FastnoisyError(f"{place} has no images in it.")
    return items


def _table(place: Place) -> list[Item]:
    """With a `path` column, every row gets a row of output. Any other table is read as `shard` reads it."""
    try:
        rows = [cells for _, cells in read_records(place, lambda _: ["path", "label"])]
    except NoKeyColumnError:
        listing = read_source(place, Columns())
        names = [*listing.classes, None]  # ABSENT indexes the last
        columns = zip(listing.keys.to_pylist(), listing.given.tolist(), listing.place.tolist(), strict=True)
        return [Item(key, names[given], listing.origin, key, at) for key, given, at in columns]
    files = Files(place.parent)
    return [Item(path, class_name(label), files, key_of(path)) for path, label in rows]


def _data_set(dataset: Dataset) -> list[Item]:
    samples = _Samples(dataset)
    names = [*dataset.classes, None]
    pairs = zip(dataset.keys(), dataset.labels.given.tolist(), strict=True)
    return [Item(key, names[given], samples, place=sample) for sample, (key, given) in enumerate(pairs)]


def _tar(tar: Place) -> list[Item]:
    members, damage = list_archive(tar)
    members = [member for member in members if member.name.rpartition(".")[2].casefold() in web_tars.IMAGE_EXTENSIONS]
    files = Files(tar.parent, [tar], np.array([(0, member.offset, member.size) for member in members], np.int64))
    items = [Item(f"{tar.name}/{member.name}", None, files, place=n) for n, member in enumerate(members)]
    return items + ([Item(tar.name, None, _Damage(damage))] if damage else [])
