"""Class folders: SOURCE/CLASS/..., SOURCE/SPLIT/CLASS/... or SOURCE/CLASS/SPLIT/..."""

import re
import unicodedata
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import ABSENT, SPLITS
from fastnoisy.shards.sources.listing import Draft
from fastnoisy.shards.sources.markers import UNLABELLED_NAMES
from fastnoisy.shards.sources.names import IMAGE_FOLDERS, SPLIT_NAMES, split_folders, words_of
from fastnoisy.shards.sources.rows import Rows
from fastnoisy.storage.texts import Texts
from fastnoisy.storage.urls import Place

LEVELS = ("folder", "subfolder")
"""The values of --label-column that say which folders are the classes."""
IF_CLASSES = "If the folders are the classes, add --label-column folder."
_BATCH = re.compile(r"(batch|part|chunk|shard|fold|split|images?|imgs|upload)[ _-]*\d+|\d{4}-\d\d-\d\d", re.IGNORECASE)
_TO_PREDICT = {"pred", "predict", "prediction", "predictions"}
"""Words in the name of a folder of unlabelled test images, as in seg_pred."""


class _Folder(NamedTuple):
    """A folder that holds images."""

    split: str
    below: list[str]
    """The names from its class's folder on. With none, its images are unlabelled."""


def read(source: Place, images: Texts, level: str | None = None) -> Draft:
    """Label the images by their folders, and refuse a tree that can be read in two ways unless `level` is given."""
    paths, homes = images.folders
    counts = Counter(dict(zip(paths, np.bincount(homes).tolist(), strict=True)))
    loose = counts.pop("", 0)
    if loose > counts.total():
        which = "most of its images" if counts else "images"
        raise FastnoisyError(f"{source} has no class folders with {which} in them.")
    folders, layout = _splits(source, {folder: folder.split("/") for folder in counts}, level)
    if level is None:
        _refuse_unclear(source, folders, counts)
    if level == "subfolder":
        if shallow := [path for path, folder in folders.items() if len(folder.below) == 1]:
            raise FastnoisyError(f"{source / shallow[0]} has images that are in no subfolder. Move them into one.")
        folders = {path: _Folder(split, below[1:]) for path, (split, below) in folders.items()}
        layout = layout.replace("class folders", "class subfolders")
    names = _class_names({(split, below[0]) for split, below in folders.values() if below})
    return Draft(_rows(images, folders, names), layout)


def _rows(images: Texts, folders: dict[str, _Folder], classes: dict[str, str]) -> Rows:
    """Return the images that are in a folder. `classes` has the class of each folder's name."""
    paths, homes = images.folders
    is_inside = np.array(list(map(bool, paths)), bool)[homes]
    homes = homes[is_inside]
    numbers = {name: number for number, name in enumerate(sorted(set(classes.values())))}
    splits = np.zeros(len(paths), np.int8)
    labels = np.full(len(paths), ABSENT, np.int32)
    for number, path in enumerate(paths):
        if folder := folders.get(path):
            splits[number] = SPLITS.index(folder.split)
            labels[number] = numbers[classes[folder.below[0]]] if folder.below else ABSENT
    return Rows.from_columns(images.filter(is_inside), list(numbers), split=splits[homes], given=labels[homes])


def _splits(source: Place, paths: dict[str, list[str]], level: str | None) -> tuple[dict[str, _Folder], str]:
    """Return each folder's split and the names below it, and a phrase for the layout."""
    tops = sorted({parts[0] for parts in paths.values()})
    splits = split_folders(tops)
    aside = {name: "train" for name in tops if name.casefold() in UNLABELLED_NAMES}
    if splits:
        aside |= {name: "test" for name in tops if _TO_PREDICT.intersection(words_of(name)) and name not in splits}
    others = [name for name in tops if name not in splits and name not in aside]
    if others or not splits:
        _refuse_mixed(source, paths, splits, others, level)
        return _without_split_folders(source, paths, level)

    folders: dict[str, _Folder] = {}
    flat = list(aside)
    for top, split in splits.items():
        inner = {path: parts[1:] for path, parts in paths.items() if parts[0] == top}
        while len(firsts := {parts[0] if parts else "" for parts in inner.values()}) == 1:
            first = firsts.pop()
            # A class "train" holds images. An archive that was unpacked into a folder of its own name holds folders.
            is_class = first == "train" and any(len(parts) == 1 for parts in inner.values()) and top != "train"
            if is_class or not (first == top or first.casefold() in IMAGE_FOLDERS or split_folders([first])):
                break
            inner = {path: parts[1:] for path, parts in inner.items()}
        if not any(inner.values()):
            flat.append(top)
        elif stray := [path for path, parts in inner.items() if not parts]:
            raise FastnoisyError(
                f"{source / stray[0]} has images that are in no class folder. Move them into one, or into `unlabelled`."
            )
        folders |= {path: _Folder(split, parts) for path, parts in inner.items()}
    folders |= {path: _Folder(aside[parts[0]], []) for path, parts in paths.items() if parts[0] in aside}
    phrases = []
    if labelled := [f"{top}/" for top in splits if top not in flat]:
        phrases.append(f"class folders in {', '.join(labelled)}")
    if flat:
        phrases.append(f"unlabelled images in {', '.join(f'{top}/' for top in flat)}")
    return folders, "; ".join(phrases)


def _refuse_mixed(
    source: Place, paths: dict[str, list[str]], splits: dict[str, str], others: list[str], level: str | None
) -> None:
    """A class may be called "train", as in CIFAR-100. A split's folder has folders in it, or another name."""
    if deep := [parts[0] for parts in paths.values() if len(parts) > 1 and parts[0] in splits]:
        raise FastnoisyError(
            f"{source} mixes split folders ({deep[0]}) with others ({others[0]}). "
            "Move the others away, or name the folder that holds the class folders."
        )
    if level is None and (flat := [name for name in splits if name.casefold() != "train"]):
        raise FastnoisyError(
            f"{source} mixes split folders ({flat[0]}) with others ({others[0]}). "
            f"Move the class folders into train/. {IF_CLASSES}"
        )


def _without_split_folders(
    source: Place, paths: dict[str, list[str]], level: str | None
) -> tuple[dict[str, _Folder], str]:
    """Read a tree whose top folders are no splits. Splits further down must not end up in train."""
    held_out = [
        path
        for path, parts in paths.items()
        if any(SPLIT_NAMES.get(name.casefold(), "train") != "train" for name in parts[1:])
    ]
    if not held_out:
        return {path: _Folder("train", parts) for path, parts in paths.items()}, "class folders"
    is_inverted = all(len(parts) > 1 and parts[1].casefold() in SPLIT_NAMES for parts in paths.values())
    if is_inverted and (level == "folder" or all(len(parts) == 2 for parts in paths.values())):
        folders = {path: _Folder(SPLIT_NAMES[parts[1].casefold()], parts[:1]) for path, parts in paths.items()}
        return folders, "class folders with split folders in them"
    if level == "folder":
        return {path: _Folder("train", parts) for path, parts in paths.items()}, "class folders"
    raise FastnoisyError(
        f"{source} has split folders further down, such as {held_out[0]}, so it may hold several data sets. "
        f"Name the folder of one. {IF_CLASSES}"
    )


def _refuse_unclear(source: Place, folders: dict[str, _Folder], counts: Counter[str]) -> None:
    labelled = {path: folder.below for path, folder in folders.items() if folder.below}
    classes = sorted({below[0] for below in labelled.values()})
    if generic := [name for name in classes if name.casefold() in IMAGE_FOLDERS]:
        count = "only one class folder" if len(classes) == 1 else "a class folder"
        raise FastnoisyError(f"{source} has {count}, {generic[0]!r}, which is hardly a class's name. {IF_CLASSES}")
    if len(set((nested := split_folders(classes)).values())) > 1:
        inner = next(path for path, below in labelled.items() if below[0] in nested)
        raise FastnoisyError(f"{source} has split folders inside a split, as in {inner}. Name the one that holds them.")
    owners = defaultdict(set)
    for below in labelled.values():
        if len(below) > 1:
            owners[below[1]].add(below[0])
    is_deep = 2 * sum(counts[path] for path, below in labelled.items() if len(below) > 1) > counts.total()
    if is_deep and len(owners) > 1 and (shared := [name for name in sorted(owners) if len(owners[name]) > 1]):
        first, second, *_ = sorted(owners[shared[0]])
        raise FastnoisyError(
            f"{source} has both {first}/{shared[0]} and {second}/{shared[0]}. If {first!r} is a class, add "
            f"--label-column folder. If {shared[0]!r} is, add --label-column subfolder."
        )
    if classes and all(map(_BATCH.fullmatch, classes)):
        deeper = " If their subfolders are, add --label-column subfolder." if is_deep else ""
        raise FastnoisyError(f"The folders of {source}, such as {classes[0]}, look like batches. {IF_CLASSES}{deeper}")


def _class_names(folders: set[tuple[str, str]]) -> dict[str, str]:
    """Take (split, folder name) pairs, and return each name's class.

    Names that differ only in Unicode form, spaces or letter case are one class, spelt as in train. Only where a split
    has both `A` and `a`, as a set of letters does, is the case kept.
    """
    tidy = {name: " ".join(unicodedata.normalize("NFC", name).split()) or name for _, name in folders}
    spellings: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for split, name in folders:
        spellings[tidy[name].casefold()][split].add(tidy[name])
    classes = {}
    for name, spelling in tidy.items():
        by_split = spellings[spelling.casefold()]
        keeps_case = any(len(names) > 1 for names in by_split.values())
        classes[name] = spelling if keeps_case else min(by_split[min(by_split, key=SPLITS.index)])
    return classes
