"""Sources of labelled images, one file to a layout."""

import math
import re
from contextlib import suppress
from dataclasses import replace

from braceexpand import braceexpand

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import MANIFEST
from fastnoisy.shards.sources import (
    animal10n,
    cifar,
    clothing1m,
    controlled_web_labels,
    folders,
    food101n,
    mnist,
    parquet_images,
    sidecars,
    table,
    tiny_imagenet,
    trees,
    web_tars,
    webvision,
)
from fastnoisy.shards.sources.archive_folders import InArchive, open_folder, tar_folder
from fastnoisy.shards.sources.archives import open_archive, uncompressed
from fastnoisy.shards.sources.file_tree import Tree, at_top, ending_with
from fastnoisy.shards.sources.listing import Columns, Listing
from fastnoisy.shards.sources.names import ARCHIVE_ENDINGS, TAR_ENDINGS
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.own_folders import is_own_folder
from fastnoisy.shards.sources.unsupported import why_unread
from fastnoisy.storage.parquet_reading import PARQUET_ENDINGS
from fastnoisy.storage.text_table import NotATableError
from fastnoisy.storage.urls import Place, locate

MAX_TARS = 1_000_000
_LAYOUTS = (clothing1m, webvision, controlled_web_labels, food101n, tiny_imagenet, mnist, cifar, animal10n)
"""Each has `read(source, columns, workers)`, which returns None for a folder that is not in its layout."""


def read_source(source: Place, columns: Columns, workers: int = 1) -> Listing:
    """Read a table, tars, Parquet files, or a folder or an archive in the layout that its files show."""
    listing = _read(source, columns, workers)
    if isinstance(listing.origin, Files) and isinstance(root := listing.origin.root, InArchive):
        layout = f"{listing.layout}, in {root.contents.path.name}"
        listing = replace(listing, layout=layout, rejected=listing.rejected + root.contents.faults)
    if not len(listing.keys):
        cause = " {}: {}.".format(*listing.rejected[0]) if listing.rejected else ""
        raise FastnoisyError(f"{source} lists no image with a label.{cause}")
    return listing


def _read(source: Place, columns: Columns, workers: int) -> Listing:
    name = source.name.casefold()
    if source.is_dir():
        if is_own_folder(source, [MANIFEST]):
            raise FastnoisyError(
                f"{source} is a data set already, and its tars lack its verified labels and its corrections. "
                "Train on it as it is, or shard its source again."
            )
        return _read_folder(source, columns, workers)
    if source.is_file():
        if name.endswith(ARCHIVE_ENDINGS):
            return _read_archive(source, columns, workers)
        if reason := why_unread(source.name):
            raise FastnoisyError(f"{source} {reason}")
        if name.endswith(PARQUET_ENDINGS) and parquet_images.holds_images(source, columns):
            return parquet_images.read(source, [source], columns)
        return table.read(source, columns)
    if not isinstance(source, InArchive) and (inner := _inside_archive(source)):
        return _read(inner, columns, workers)
    if name.endswith(TAR_ENDINGS):
        return web_tars.read(source, expand_tars(source), columns, workers)
    raise FastnoisyError(f"The source {source} does not exist. Name a folder of images, a label table or an archive.")


def _inside_archive(source: Place) -> InArchive | None:
    """Follow a path such as photos.zip/train.csv."""
    parts = str(source).split("/")
    for depth, name in enumerate(parts[:-1], 1):
        path = locate("/".join(parts[:depth]))
        if name.casefold().endswith(ARCHIVE_ENDINGS) and path.is_file():
            return open_folder(path) / "/".join(parts[depth:])
    return None


def _read_archive(source: Place, columns: Columns, workers: int) -> Listing:
    if not source.name.casefold().endswith(TAR_ENDINGS):
        return _read_folder(open_folder(source), columns, workers)
    (tar,), spool = uncompressed([source])
    with open_archive(tar) as archive:
        if web_tars.has_samples(archive.members, columns) and columns.given not in folders.LEVELS:
            with suppress(sidecars.NoLabelsError):  # the JSON may be a scraper's notes, in class folders
                return web_tars.read_open(tar, archive, spool, columns)
        folder = tar_folder(tar, archive.members, archive.damage, spool)
        archive.members.clear()
    return _read_folder(folder, columns, workers)


def _read_folder(source: Place, columns: Columns, workers: int, tree: Tree | None = None) -> Listing:
    for layout in _LAYOUTS:
        if (listing := layout.read(source, columns, workers)) is not None:
            return replace(listing, has_class_list=True)
    tree = tree or Tree.of(source)
    if (listing := _read_packed(tree, columns, workers)) is not None:
        return listing
    found = trees.read(tree, columns, workers)
    if isinstance(found, Listing):
        return found
    listing = _read_folder(source / found, columns, workers, tree.inside(found))
    outside = list(at_top(tree.photos))
    trees.name_unread(path for path in tree.label_files if not path.startswith(f"{found}/"))
    return replace(
        listing,
        layout=f"{listing.layout}, under {found}/",
        unlisted=listing.unlisted + len(outside),
        unlisted_examples=listing.unlisted_examples or outside[:1],
    )


def _read_packed(tree: Tree, columns: Columns, workers: int) -> Listing | None:
    """Read a folder whose images are in tars, in one archive, or in Parquet files."""
    source = tree.root
    if len(tree.photos) <= trees.MOST_PREVIEWS and not columns.image_root:
        archives = web_tars.find_tars(source, TAR_ENDINGS)
        if len(archives) > 1:
            return web_tars.read(source, archives, columns, workers)
        if not archives and not tree.images:
            archives = [source / path for path in ending_with(tree.others, ARCHIVE_ENDINGS)]
        has_table = bool(ending_with(tree.label_files, (".csv", ".tsv", ".jsonl")))
        # A table may label the archive's images. Only WebDataset's have labels that surely outrank it.
        if len(archives) == 1 and not has_table:
            return _read_archive(archives[0], columns, workers)
        if len(archives) == 1 and archives[0].name.casefold().endswith(TAR_ENDINGS):
            with suppress(sidecars.NoLabelsError):
                return web_tars.read(source, archives, columns, workers)
    parquets = [source / path for path in ending_with(tree.others, PARQUET_ENDINGS)]
    try:
        has_images = bool(parquets) and parquet_images.holds_images(parquets[0], columns)
    except NotATableError:
        if not tree.photos:
            raise
        return None  # as when img2dataset was stopped before it closed its report
    return parquet_images.read(source, parquets, columns) if has_images else None


def expand_tars(pattern: Place) -> list[Place]:
    if pattern.is_file():
        return [pattern]
    try:
        if _count_names(str(pattern)) <= MAX_TARS:
            return [locate(name) for name in braceexpand(str(pattern))]
    except ValueError:
        raise FastnoisyError(f"The braces in {pattern} are not balanced. Write data-{{000..127}}.tar.") from None
    raise FastnoisyError(f"{pattern} names more tars than the limit of {MAX_TARS}.")


def _count_names(pattern: str) -> int:
    """Count from the innermost braces outwards, since braceexpand lists every range before it yields a name."""

    def product(text: str) -> int:
        return math.prod(map(int, re.findall(r"\0(\d+)\0", text)))

    def count(braces: re.Match[str]) -> str:
        total = sum(map(product, braces[1].split(",")))
        if ends := re.fullmatch(r"(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?", braces[1]):
            first, last = (ord(end) if end.isalpha() else int(end) for end in ends.group(1, 2))
            total = abs(last - first) // (int(ends[3] or 1) or 1) + 1
        return f"\0{total}\0"

    pattern = re.sub(r"\\.", "_", pattern)
    found = 1
    while found:
        pattern, found = re.subn(r"\{([^{}]*)\}", count, pattern)
    return product(pattern)
