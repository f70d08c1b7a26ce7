"""Finding the files of a folder, without the clutter, and without what fastnoisy has written there."""

import itertools
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources.names import has_image_extension, is_clutter, may_be_image, split_folders
from fastnoisy.shards.sources.own_folders import OWN_NAMES, is_own_folder, own_names
from fastnoisy.storage.texts import NOT_FOUND, Texts
from fastnoisy.storage.urls import Place, Url

Wanted = Callable[[str], bool]
"""Says by its relative path whether to enter a folder."""
_ENTRIES_AT_ONCE = 10_000
"""Of a folder. One folder may hold millions of images."""


def find_files(folder: Place) -> Texts:
    """Return the relative paths at any depth, in no order."""
    return Texts.of(_list(folder) if isinstance(folder, Url) else _walk(str(folder)))


def find_images(folder: Place) -> list[str]:
    return sorted(filter(may_be_image, find_files(folder)))


def search_images(folder: Place, wanted: Wanted) -> Iterator[str]:
    """Yield the images in the wanted folders. The search is ours and not the user's, so it is quiet and forgiving."""
    if not isinstance(folder, Url):
        yield from filter(may_be_image, _walk(str(folder), wanted))
        return
    try:
        paths = _list(folder)
    except FastnoisyError:  # a bucket may allow reading, and not listing
        return
    yield from (path for path in paths if may_be_image(path) and wanted(posixpath.dirname(path)))


def images_near(root: Place, keys: Texts) -> Iterator[str]:
    """Yield the images in and beside the folders of `keys`, and in split folders.

    A table may lie in a home folder, or reach its images through a link to a whole disk, so not all is searched.
    """
    named = set(keys.folders[0])
    parents = {"", *named, *map(posixpath.dirname, named)}
    above = {folder.rsplit("/", depth)[0] for folder in named for depth in range(folder.count("/") + 1)}

    def wanted(folder: str) -> bool:
        top = folder.partition("/")[0]
        return folder in above or posixpath.dirname(folder) in parents or bool(split_folders([top]))

    return search_images(root, wanted)


def unnamed(images: Iterable[str], keys: Iterable[str]) -> Texts:
    """Return the sorted images that are not among `keys`. Only a usual extension makes an unread file an image."""
    paths = Texts.of(images)
    own, named = (texts.map(composed, changes=r"[^\x00-\x7f]") for texts in (paths, Texts.of(keys)))
    paths = paths.filter(own.index_in(named) == NOT_FOUND).sorted()
    return paths.filter(paths.test_endings(has_image_extension) & ~paths.repeats())


def composed(path: str) -> str:
    """macOS writes accents in file names decomposed, and spreadsheets write them composed."""
    return path if path.isascii() else unicodedata.normalize("NFC", path)


def _is_passed_over(folder: Place, names: list[str]) -> bool:
    if is_own := is_own_folder(folder, names):
        say(f"Passing over {folder}, which fastnoisy has written.")
    return is_own


def _list(root: Url) -> list[str]:
    folders = defaultdict(list)
    for path in root.sizes(deep=True):
        folder, _, name = path.rpartition("/")
        folders[folder].append(name)
    own = tuple(f"{folder}/" for folder, names in folders.items() if folder and _is_passed_over(root / folder, names))
    paths = []
    for folder, names in folders.items():
        prefix = f"{folder}/" if folder else ""
        if not prefix.startswith(own) and not any(map(is_clutter, folder.split("/"))):
            paths += [prefix + name for name in names if not is_clutter(name)]
    return paths


def _walk(root: str, wanted: Wanted | None = None) -> Iterator[str]:
    """Follow links, except those back to a folder above."""
    pending: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(root),))]
    while pending:
        prefix, above = pending.pop()
        listing = _entries(above[-1], is_forgiving=wanted is not None)
        entries = list(itertools.islice(listing, _ENTRIES_AT_ONCE))
        is_own = is_own_folder if wanted else _is_passed_over
        names = [entry.name for entry, _ in entries] if len(entries) < _ENTRIES_AT_ONCE else own_names(Path(above[-1]))
        if prefix and not OWN_NAMES.isdisjoint(names) and is_own(Path(root, prefix), names):
            continue
        for entry, is_folder in itertools.chain(entries, listing):
            name = entry.name
            if is_clutter(name):
                continue
            if not is_folder:
                yield prefix + name
            elif wanted is None or wanted(prefix + name):
                # Resolving a path costs a system call for each of its parts.
                target = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                if target not in above:
                    pending.append((f"{prefix}{name}/", (*above, target)))


def _entries(folder: str, *, is_forgiving: bool) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Yield each entry, and whether it is a folder or a link to one."""
    try:
        with os.scandir(folder) as listing:
            for entry in listing:
                yield entry, entry.is_dir()
    except OSError:
        if not is_forgiving:
            raise
