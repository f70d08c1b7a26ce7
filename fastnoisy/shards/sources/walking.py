"""Finding the files of a folder that may be images."""

import mimetypes
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fastnoisy.console import say
from fastnoisy.shards.sources.listing import is_clutter
from fastnoisy.shards.sources.own_folders import is_own_folder
from fastnoisy.storage.urls import Place, Url

_DATA_EXTENSIONS = {".npy", ".parquet", ".jsonl", ".safetensors", ".onnx"}
"""What an unfinished job of ours may leave, and Python knows no type for."""


def may_be_image(name: str) -> bool:
    """Scraped images often have no extension, or an odd one."""
    extension = os.path.splitext(name)[1].lower()
    return extension not in _DATA_EXTENSIONS and mimetypes.types_map.get(extension, "image/").startswith("image/")


def find_images(folder: Place) -> list[str]:
    """Return the sorted relative paths, at any depth, but for those in the folders that fastnoisy has written."""
    paths = _list(folder) if isinstance(folder, Url) else _walk(str(folder))
    return sorted(filter(may_be_image, paths))


def _is_passed_over(folder: Place, names: list[str]) -> bool:
    if is_own := is_own_folder(folder, names):
        say(f"Passing over {folder}, which fastnoisy has written.")
    return is_own


def _list(root: Url) -> list[str]:
    paths = list(root.sizes(deep=True))
    folders = defaultdict(list)
    for folder, name in map(posixpath.split, paths):
        folders[folder].append(name)
    own = tuple(f"{folder}/" for folder, names in folders.items() if folder and _is_passed_over(root / folder, names))
    return [path for path in paths if not path.startswith(own) and not any(map(is_clutter, path.split("/")))]


def _walk(root: str) -> Iterator[str]:
    """Follow links, except those back to a folder above."""
    pending: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(root),))]
    while pending:
        prefix, above = pending.pop()
        with os.scandir(above[-1]) as listing:
            entries = list(listing)
        if prefix and _is_passed_over(Path(root, prefix), [entry.name for entry in entries]):
            continue
        for entry in entries:
            if is_clutter(entry.name):
                continue
            if not entry.is_dir():
                yield prefix + entry.name
            elif (target := os.path.realpath(entry)) not in above:
                pending.append((f"{prefix}{entry.name}/", (*above, target)))
