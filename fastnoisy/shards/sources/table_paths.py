"""Finding the file that each cell of a table's path column means."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from urllib.parse import unquote

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources.listing import key_of
from fastnoisy.shards.sources.names import split_in
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.walking import composed
from fastnoisy.storage.urls import Place, concurrently

_SAMPLE = 32
"""Rows that are looked up to learn how a table writes its paths."""
_LABEL_STUDIO_FILE = re.compile(r".*/data/local-files/\?d=")
_LABEL_STUDIO_UPLOAD = re.compile(r"^[0-9a-f]{8}-")
"""What Label Studio puts before the name of a file that is uploaded to it."""

Index = dict[str, list[str]]


def locate_images(
    root: Place, base: str, cells: list[str], splits: Sequence[str | None], images: Callable[[], list[str]]
) -> list[str] | None:
    """Return each cell's path below `root`, or None if no image is found.

    The cells are taken as paths from the folder `base`. If they are not, they are searched for among `images()`.
    `splits` has the split that the table states for each.
    """
    prefix = f"{base}/" if base else ""
    keys = [key_of(cell if cell.startswith("/") else prefix + cell) for cell in cells]
    sample = _sample(keys)
    found = [key for key, exists in zip(sample, concurrently(Files(root).has, sample), strict=True) if exists]
    if 2 * len(found) >= len(sample) or any(key.startswith(("/", "../")) for key in found):
        return keys
    matches = _search(cells, images())
    if not any(matches):
        return keys if found else None
    matches = [[key] if key in paths else paths for key, paths in zip(keys, matches, strict=True)]
    if any(len(paths) > 1 for paths in matches):  # as where train/ and test/ both count from 1
        matches = [_in_split(paths, split) for paths, split in zip(matches, splits, strict=True)]
    for cell, paths in zip(cells, matches, strict=True):
        if len(paths) > 1:
            same_folder = posixpath.dirname(paths[0]) == posixpath.dirname(paths[1])
            remedy = (
                "Write the extensions in the table." if same_folder else "Name the images' folder with --image-root."
            )
            raise FastnoisyError(f"In {root}, the table's {cell!r} could be {paths[0]} or {paths[1]}. {remedy}")
    return [paths[0] if paths else key for key, paths in zip(keys, matches, strict=True)]


def _sample(values: list[str]) -> list[str]:
    return values[:: len(values) // _SAMPLE + 1]


def _search(cells: list[str], images: list[str]) -> list[list[str]]:
    """Return the images whose paths end as each cell does, with or without an extension.

    A table from another machine starts its paths with folders that are not here. Only folders that all its paths
    share are dropped, or cat/1.jpg could be taken for dog/1.jpg.
    """

    @cache
    def index(depth: int) -> Index:
        endings: Index = defaultdict(list)
        for path in images:
            ending = "/".join(composed(path).split("/")[-depth:])
            endings[ending].append(path)
            if (stem := posixpath.splitext(ending)[0]) != ending:
                endings[stem].append(path)
        return endings

    def look_up(path: str, dropped: str, is_upload: bool) -> list[str]:
        ending = path.removeprefix(dropped)
        if is_upload:
            ending = _LABEL_STUDIO_UPLOAD.sub("", ending)
        return index(ending.count("/") + 1).get(ending, [])

    paths = list(map(_as_path, cells))
    shared = posixpath.commonprefix([path for path in paths if "/" in path])
    starts = ["", *(shared[: slash.end()] for slash in re.finditer("/", shared))]
    readings = [(start, False) for start in starts] + [(starts[-1], True)]
    best = max(readings, key=lambda reading: sum(bool(look_up(path, *reading)) for path in _sample(paths)))
    return [look_up(path, *best) for path in paths]


def _as_path(cell: str) -> str:
    if "?d=" in cell:
        cell = unquote(_LABEL_STUDIO_FILE.sub("", cell))
    elif cell.startswith(("http://", "https://", "file://", "/data/upload/")):
        cell = unquote(cell.partition("?")[0])
    return composed(key_of(cell))


def _in_split(paths: list[str], split: str | None) -> list[str]:
    """Leave out the paths in another split's folder."""
    return [path for path in paths if not split or split_in(posixpath.dirname(path)) in (None, split)]
