"""The files below a folder, as those that may be images and the others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastnoisy.shards.sources.names import TABLE_ENDINGS, extension_of, has_image_extension, is_note, may_be_image
from fastnoisy.shards.sources.walking import find_files
from fastnoisy.storage.text_table import check_row_count
from fastnoisy.storage.texts import Texts
from fastnoisy.storage.urls import Place

_LABEL_EXTENSIONS = {"json", "txt", "xml", "cls", "xlsx", "xls", "ods", "mat", *(end[1:] for end in TABLE_ENDINGS)}


@dataclass(frozen=True)
class Tree:
    """The paths are relative to the root, and sorted."""

    root: Place
    images: Texts
    others: Texts

    @classmethod
    def of(cls, root: Place) -> "Tree":
        files = find_files(root)
        is_image = files.test_endings(has_image_extension)
        is_image[~is_image] = files.filter(~is_image).test(may_be_image)
        check_row_count(root, int(is_image.sum()), "images")
        return cls(root, files.filter(is_image).sorted(), files.filter(~is_image).sorted())

    @cached_property
    def photos(self) -> Texts:
        """The files that are images by their extension."""
        return self.images.filter(self.images.test_endings(has_image_extension))

    @cached_property
    def label_files(self) -> Texts:
        """The files that may hold labels, those nearest the top first."""
        paths = self.others.filter(self.others.test_endings(lambda end: extension_of(end) in _LABEL_EXTENSIONS))
        paths = paths.filter(paths.test(lambda path: not is_note(path) and "submission" not in path.casefold()))
        folders, homes = paths.folders
        depths = np.array([folder.count("/") + bool(folder) for folder in folders], np.int16)
        return paths.take(np.argsort(depths[homes], kind="stable"))

    def inside(self, folder: str) -> "Tree":
        prefix = f"{folder}/"
        images, others = (
            Texts.of(path.removeprefix(prefix) for path in paths if path.startswith(prefix))
            for paths in (self.images, self.others)
        )
        return Tree(self.root / folder, images, others)


def ending_with(paths: Texts, endings: tuple[str, ...]) -> list[str]:
    """Return the few paths, such as tables or archives, that end so in any letter case."""
    extensions = set(map(extension_of, endings))
    likely = paths.filter(paths.test_endings(lambda end: extension_of(end) in extensions))
    return [path for path in likely if path.casefold().endswith(endings)]


def in_folders(paths: Texts, is_wanted: Callable[[str], bool]) -> Texts:
    """Return the paths whose folder is wanted. That of a file at the top is ""."""
    folders, homes = paths.folders
    return paths.filter(np.array(list(map(is_wanted, folders)), bool)[homes])


def at_top(paths: Texts) -> Texts:
    return in_folders(paths, lambda folder: not folder)


def top_folders(paths: Texts) -> set[str]:
    return {folder.partition("/")[0] for folder in paths.folders[0] if folder}
