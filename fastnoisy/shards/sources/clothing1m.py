"""The Clothing1M layout: two `path label` lists, lists of the paths in each split, and the images, loose or in tars."""

import numpy as np

from fastnoisy.distributed.workers import in_processes
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources import lists
from fastnoisy.shards.sources.archives import list_archive
from fastnoisy.shards.sources.listing import Columns, Draft, Listing, Row, refuse_columns
from fastnoisy.shards.sources.names import is_clutter
from fastnoisy.shards.sources.origins import NOWHERE, Files
from fastnoisy.shards.sources.walking import images_near, unnamed
from fastnoisy.storage.files import entries
from fastnoisy.storage.urls import Place

_CLASSES = "category_names_eng.txt"
_GIVEN = "noisy_label_kv.txt"
_VERIFIED = "clean_label_kv.txt"
# A path in several lists goes to the last one, so that val and test images are never trained on.
_KEY_LISTS = {
    "noisy_train_key_list.txt": "train",
    "clean_train_key_list.txt": "train",
    "clean_val_key_list.txt": "val",
    "clean_test_key_list.txt": "test",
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
    given, verified = (lists.labels(folder / name, classes) if name in needed else {} for name in (_GIVEN, _VERIFIED))
    splits = {key: _KEY_LISTS[name] for name in key_lists for _, key in lists.lines(folder / name)}
    origin, places, damaged = _index_tars(source, workers)
    rows = (
        Row(key, split, given.get(key), verified.get(key), place=places.get(key.removeprefix("images/"), NOWHERE))
        for key, split in splits.items()
    )
    images = [f"images/{name}" for name in places] or images_near(source, splits)
    return Draft(list(rows), "Clothing1M", classes, damaged).build(origin, unnamed(images, splits))


def _index_tars(source: Place, workers: int) -> tuple[Files, dict[str, int], list[tuple[str, str]]]:
    """The images come as images/0.tar to images/9.tar, whose members' names start below images/."""
    tars = [
        folder / name
        for folder in (source, source / "images")
        for name in sorted(entries(folder))
        if name.endswith(".tar") and not is_clutter(name)
    ]
    places: dict[str, int] = {}
    members: list[tuple[int, int, int]] = []
    damaged = []
    for number, (found, damage) in enumerate(in_processes(list_archive, tars, workers)):
        places.update((member.name.removeprefix("images/"), len(members) + n) for n, member in enumerate(found))
        members += [(number, member.offset, member.size) for member in found]
        damaged += [(tars[number].name, damage)] if damage else []
    return Files(source, tars, np.array(members, np.int64).reshape(-1, 3)), places, damaged
