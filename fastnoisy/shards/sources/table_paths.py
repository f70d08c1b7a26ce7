"""Finding the file that each cell of a table's path column means."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from urllib.parse import unquote

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import SPLITS
from fastnoisy.shards.sources.listing import key_of, keys_of
from fastnoisy.shards.sources.names import split_in
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.walking import composed
from fastnoisy.storage.spilling import in_blocks
from fastnoisy.storage.texts import Texts
from fastnoisy.storage.urls import Place, concurrently

UNSTATED = -1
"""The split of a row for which neither a column nor the table's name gives one."""
_SAMPLE = 32
"""Rows that are looked up to learn how a table writes its paths."""
_LABEL_STUDIO_FILE = re.compile(r".*/data/local-files/\?d=")
_LABEL_STUDIO_UPLOAD = re.compile(r"^[0-9a-f]{8}-")
"""What Label Studio puts before the name of a file that is uploaded to it."""

_split_in = lru_cache(2**16)(split_in)


def locate_images(
    root: Place, base: str, cells: Texts, splits: np.ndarray, images: Callable[[], Texts]
) -> Texts | None:
    """Return each cell's path below `root`, or None if no image is found.

    The cells are taken as paths from the folder `base`. If they are not, they are searched for among `images()`.
    `splits` has the split that the table states for each.
    """
    keys = keys_of(cells.map(lambda cell: cell if cell.startswith("/") else f"{base}/{cell}") if base else cells)
    sample = _sample(keys)
    found = [key for key, exists in zip(sample, concurrently(Files(root).has, sample), strict=True) if exists]
    if 2 * len(found) >= len(sample) or any(key.startswith(("/", "../")) for key in found):
        return keys
    listed = images()
    # Each row's place among the listed images, or else among the keys that follow them.
    anywhere = len(listed) + np.arange(len(keys))
    in_split = anywhere.copy()
    needs_splits = False  # as where train/ and test/ both count from 1
    unclear: tuple[int, list[str]] = (len(keys), [])
    for row, matches in _search(cells, keys, listed):
        needs_splits |= len(matches) > 1
        anywhere[row] = next(iter(matches.values()))
        if paths := _in_split(matches, splits[row]):
            in_split[row] = matches[paths[0]]
        if len(paths) > 1:
            unclear = min(unclear, (row, paths))
    if not (anywhere < len(listed)).any():
        return keys if found else None
    row, paths = unclear
    if paths:
        same_folder = posixpath.dirname(paths[0]) == posixpath.dirname(paths[1])
        remedy = "Write the extensions in the table." if same_folder else "Name the images' folder with --image-root."
        raise FastnoisyError(f"In {root}, the table's {cells[row]!r} could be {paths[0]} or {paths[1]}. {remedy}")
    return (listed + keys).take(in_split if needs_splits else anywhere)


def _sample(values: Texts) -> list[str]:
    return [values[row] for row in range(0, len(values), len(values) // _SAMPLE + 1)]


def _search(cells: Texts, keys: Texts, images: Texts) -> Iterator[tuple[int, dict[str, int]]]:
    """Yield the rows that have images whose paths end as the cell does, with those paths and their places."""
    if not images:
        return
    paths = cells.map(_as_path)
    reading = _best_reading(paths, images)
    endings = paths if reading == ("", False) else paths.map(lambda path: _ending(path, *reading))
    for (rows, own), (places, others) in endings.paired_with(images, _first_name):
        look_up = _finder(list(zip(others, places.tolist(), strict=True)))
        for row, ending in zip(rows.tolist(), own, strict=True):
            if matches := look_up(ending):
                is_plain = len(matches) > 1 and keys[row] in matches
                yield row, {keys[row]: matches[keys[row]]} if is_plain else matches


def _best_reading(paths: Texts, images: Texts) -> tuple[str, bool]:
    """Return the start to drop from each path, and whether Label Studio has renamed the files.

    A table from another machine starts its paths with folders that are not here. Only folders that all its paths
    share are dropped, or cat/1.jpg could be taken for dog/1.jpg.
    """
    shared = _shared_start(path for path in paths if "/" in path)
    starts = ["", *(shared[: slash.end()] for slash in re.finditer("/", shared))]
    readings = [(start, False) for start in starts] + [(starts[-1], True)]
    sample = _sample(paths)
    names = {_first_name(_ending(path, *reading)) for path in sample for reading in readings}
    look_up = _finder([(image, place) for place, image in enumerate(images) if _first_name(image) in names])
    return max(readings, key=lambda reading: sum(bool(look_up(_ending(path, *reading))) for path in sample))


def _shared_start(paths: Iterable[str]) -> str:
    return posixpath.commonprefix([posixpath.commonprefix(block) for block in in_blocks(paths) if block])


def _ending(path: str, dropped: str, is_upload: bool) -> str:
    ending = path.removeprefix(dropped)
    return _LABEL_STUDIO_UPLOAD.sub("", ending) if is_upload else ending


def _first_name(path: str) -> str:
    """Return what an image's path shares with every ending that finds it."""
    return composed(path.rpartition("/")[2].partition(".")[0])


def _finder(images: list[tuple[str, int]]) -> Callable[[str], dict[str, int]]:
    """Return a function that finds the images, with their places, whose paths end so, with or without an extension."""

    @cache
    def index(depth: int) -> dict[str, list[tuple[str, int]]]:
        endings = defaultdict(list)
        for image in images:
            ending = "/".join(composed(image[0]).split("/")[-depth:])
            endings[ending].append(image)
            if (stem := posixpath.splitext(ending)[0]) != ending:
                endings[stem].append(image)
        return endings

    return lambda ending: dict(index(ending.count("/") + 1).get(ending, ()))


def _as_path(cell: str) -> str:
    if "?d=" in cell:
        cell = unquote(_LABEL_STUDIO_FILE.sub("", cell))
    elif cell.startswith(("http://", "https://", "file://", "/data/upload/")):
        cell = unquote(cell.partition("?")[0])
    return composed(key_of(cell))


def _in_split(paths: Iterable[str], split: int) -> list[str]:
    """Leave out the paths in another split's folder."""
    if split == UNSTATED:
        return list(paths)
    return [path for path in paths if _split_in(posixpath.dirname(path)) in (None, SPLITS[split])]
