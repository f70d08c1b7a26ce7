"""The images that a path names, for `predict`."""

from collections.abc import Callable
from functools import partial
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
from fastnoisy.shards.sources.origins import NOWHERE, Files
from fastnoisy.shards.sources.walking import find_images
from fastnoisy.storage.table_reading import read_records
from fastnoisy.storage.text_table import NoKeyColumnError
from fastnoisy.storage.urls import Place


class Item(NamedTuple):
    path: str
    given: str | None
    read: Callable[[], bytes]


def list_inputs(place: Place) -> list[Item]:
    """A given label comes from a data set or from a table's `label` column, and never from a folder's name."""
    if place.is_dir():
        if (place / MANIFEST).is_file():
            return _data_set(Dataset(place))
        items = [Item(name, None, partial(Files(place).read, name, NOWHERE)) for name in find_images(place)]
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
    return [Item(str(place), None, partial(Files(place.parent).read, place.name, NOWHERE))]


def _archive(place: Place) -> list[Item]:
    folder = open_folder(place)
    files = Files(folder)
    items = [Item(f"{place.name}/{name}", None, partial(files.read, name, NOWHERE)) for name in find_images(folder)]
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
        return [Item(key, names[given], partial(listing.origin.read, key, at)) for key, given, at in columns]
    files = Files(place.parent)
    return [Item(path, class_name(label), partial(files.read, key_of(path), NOWHERE)) for path, label in rows]


def _data_set(dataset: Dataset) -> list[Item]:
    def read(sample: int) -> bytes:
        return dataset.read(sample).tobytes()

    dataset.expect(np.arange(len(dataset)))
    names = [*dataset.classes, None]
    pairs = zip(dataset.keys(), dataset.labels.given.tolist(), strict=True)
    return [Item(key, names[given], partial(read, sample)) for sample, (key, given) in enumerate(pairs)]


def _tar(tar: Place) -> list[Item]:
    def fail() -> bytes:
        raise UnusableImageError(damage)

    members, damage = list_archive(tar)
    members = [member for member in members if member.name.rpartition(".")[2].casefold() in web_tars.IMAGE_EXTENSIONS]
    files = Files(tar.parent, [tar], np.array([(0, member.offset, member.size) for member in members], np.int64))
    items = [Item(f"{tar.name}/{member.name}", None, partial(files.read, "", n)) for n, member in enumerate(members)]
    return items + ([Item(tar.name, None, fail)] if damage else [])
