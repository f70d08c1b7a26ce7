"""The Clothing1M layout: two `path label` lists, lists of the paths in each split, and the images, loose or in tars."""

from collections.abc import Iterator

import numpy as np

from fastnoisy.distributed.workers import in_processes
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import ABSENT, TEST, TRAIN, VAL
from fastnoisy.shards.sources import lists
from fastnoisy.shards.sources.archives import list_archive
from fastnoisy.shards.sources.listing import Columns, Draft, Listing, refuse_columns
from fastnoisy.shards.sources.names import is_clutter
from fastnoisy.shards.sources.origins import NOWHERE, Files
from fastnoisy.shards.sources.rows import Rows
from fastnoisy.shards.sources.walking import images_near, unnamed
from fastnoisy.storage.files import entries
from fastnoisy.storage.texts import Texts
from fastnoisy.storage.urls import Place

_CLASSES = "category_names_eng.txt"
_GIVEN = "noisy_label_kv.txt"
_VERIFIED = "clean_label_kv.txt"
# A path in several lists goes to the last one, so that val and test images are never trained on.
_KEY_LISTS = {
    "noisy_train_key_list.txt": TRAIN,
    "clean_train_key_list.txt": TRAIN,
    "clean_val_key_list.txt": VAL,
    "clean_test_key_list.txt": TEST,
}


def read(source: Place, columns: Columns, workers: int) -> Listing | None:
    for folder in (source, source / "annotations"):
        if present := {_GIVEN, _VERIFIED, *_KEY_LISTS} & entries(folder).keys():
            break
    else:
        return None
    refuse_columns(source, columns)
    if not (key_lists := [name for name in _KEY_LISTS if name in present]):
        raise FastnoisyError(f"{folder} looks like Clothing1M, but lacks {next(iter(_KEY_LISTS))}.")
    needed = present | {_GIVEN if name.startswith("noisy") else _VERIFIED for name in key_lists}
    classes = lists.class_names(folder / _CLASSES)
    labelled = {name: lists.labels(folder / name, classes) for name in (_GIVEN, _VERIFIED) if name in needed}
    rows = Rows.joined(_key_list(folder / name, classes) for name in reversed(key_lists)).without_repeats()
    for column, name in (("given", _GIVEN), ("verified", _VERIFIED)):
        if name in labelled:
            found = rows.keys.index_in(labelled[name].keys)
            rows = rows.with_columns(**{column: np.append(labelled[name].given, ABSENT)[found]})  # NOT_FOUND is -1
    origin, members, damaged = _index_tars(source, workers)
    if members:
        # Of two members with one name, the later counts.
        backwards = np.arange(len(members))[::-1]
        found = rows.keys.map(lambda key: key.removeprefix("images/")).index_in(members.take(backwards))
        rows = rows.with_columns(place=np.append(backwards, NOWHERE)[found])
    images = (f"images/{name}" for name in members) if members else images_near(source, rows.keys)
    return Draft(rows, "Clothing1M", classes, damaged).build(origin, unnamed(images, rows.keys))


def _key_list(path: Place, classes: list[str]) -> Rows:
    return Rows.from_columns(Texts.of(key for _, key in lists.lines(path)), classes, split=_KEY_LISTS[path.name])


def _index_tars(source: Place, workers: int) -> tuple[Files, Texts, list[tuple[str, str]]]:
    """The images come as images/0.tar to images/9.tar, whose members' names start below images/."""
    tars = [
        folder / name
        for folder in (source, source / "images")
        for name in sorted(entries(folder))
        if name.endswith(".tar") and not is_clutter(name)
    ]
    members = [np.empty((0, 3), np.int64)]
    damaged = []

    def names() -> Iterator[str]:
        for number, (found, damage) in enumerate(in_processes(list_archive, tars, workers)):
            ranges = [(number, member.offset, member.size) for member in found]
            members.append(np.array(ranges, np.int64).reshape(-1, 3))
            if damage:
                damaged.append((tars[number].name, damage))
            yield from (member.name.removeprefix("images/") for member in found)

    listed = Texts.of(names())
    return Files(source, tars, np.concatenate(members)), listed, damaged
