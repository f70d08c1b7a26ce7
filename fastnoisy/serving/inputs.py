"""The images that a path names, for `predict`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import MANIFEST
from fastnoisy.shards.images import UnusableImageError
from fastnoisy.shards.sources import expand_tars, web_tars
from fastnoisy.shards.sources.archives import list_archive
from fastnoisy.shards.sources.listing import class_name, key_of
from fastnoisy.shards.sources.origins import NOWHERE, Files
from fastnoisy.shards.sources.walking import find_images
from fastnoisy.storage.table_reading import read_records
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
    if place.name.casefold().endswith(web_tars.TAR_ENDINGS):
        return [item for tar in expand_tars(place) for item in _tar(tar)]
    if not place.is_file():
        raise FastnoisyError(f"{place} does not exist. Name images, folders, tars, a table or a data set.")
    files = Files(place.parent)
    if not place.name.casefold().endswith((".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")):
        return [Item(str(place), None, partial(files.read, place.name, NOWHERE))]
    rows = (cells for _, cells in read_records(place, lambda _: ["path", "label"]))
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
