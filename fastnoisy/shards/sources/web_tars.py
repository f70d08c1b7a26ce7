"""WebDataset tars and img2dataset's tars, with the label in a `.cls` member or in a field of a `.json` member."""

import re
from array import array
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from fastnoisy.distributed.workers import in_processes
from fastnoisy.shards.sources import sidecars
from fastnoisy.shards.sources.archives import Archive, Member, Tar, open_archive, uncompressed
from fastnoisy.shards.sources.listing import Columns, Listing, relative_names
from fastnoisy.shards.sources.names import IMAGE_EXTENSIONS, SPLIT_NAMES, TAR_ENDINGS, extension_of, is_clutter
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.own_folders import is_own_folder
from fastnoisy.shards.sources.spool import Spool
from fastnoisy.storage.files import entries
from fastnoisy.storage.urls import Place

__all__ = ["IMAGE_EXTENSIONS", "TAR_ENDINGS", "find_tars", "has_samples", "read", "read_open"]

Scanned = tuple[sidecars.Scanned, np.ndarray]
"""A tar's samples, and the offset and size of each one's image."""


def find_tars(source: Place, endings: tuple[str, ...] = (".tar",)) -> list[Place]:
    """Return the tars of a folder that has no other folders than splits' folders of tars."""
    listed = {name: size for name, size in sorted(entries(source).items()) if not is_clutter(name)}
    folders = [name for name, size in listed.items() if size is None and name != "_tmp"]  # img2dataset's scratch
    others = [name for name in folders if name.casefold() not in SPLIT_NAMES]
    if any(_may_hold_samples(source / name) for name in others):
        return []
    folders = [name for name in folders if name not in others]
    inner = [find_tars(source / name, endings) for name in folders]
    if not all(inner):  # class folders, perhaps beside the tar that they were unpacked from
        return []
    own = [source / name for name in listed if name.casefold().endswith(endings)]
    return own + [tar for tars in inner for tar in tars]


def _may_hold_samples(folder: Place) -> bool:
    names = entries(folder)
    return not (all(map(is_clutter, names)) or is_own_folder(folder, names))


def has_samples(members: list[Member], columns: Columns) -> bool:
    """Tell a WebDataset tar from a folder that was packed, which may have a few JSON files too."""
    extensions = [extension_of(member.name) for member in members]
    kinds = sidecars.KINDS if columns.given == "txt" else ("json", "cls")
    images = sum(extension in IMAGE_EXTENSIONS for extension in extensions)
    return "cls" in extensions or 0 < images <= 2 * sum(extension in kinds for extension in extensions)


def read(source: Place, paths: list[Place], columns: Columns, workers: int) -> Listing:
    paths = list(dict.fromkeys(paths))
    tars, spool = uncompressed(paths)
    named = list(zip(tars, relative_names(paths), strict=True))
    return _build(source, tars, in_processes(partial(_open_and_scan, columns), named, workers), spool, columns)


def read_open(tar: Tar, archive: Archive, spool: Spool | None, columns: Columns) -> Listing:
    """Read one tar that has been listed already."""
    return _build(tar.path, [tar], [_scan(columns, tar, tar.path.name, archive)], spool, columns)


def _build(
    source: Place, tars: list[Tar], scanned: Iterable[Scanned], spool: Spool | None, columns: Columns
) -> Listing:
    layout = f"{len(tars)} WebDataset tar{'s' * (len(tars) > 1)}"
    ranges = array("q")

    def scans() -> Iterator[sidecars.Scanned]:
        for number, (scan, images) in enumerate(scanned):
            ranges.frombytes(np.insert(images, 0, number, axis=1).tobytes())
            yield scan

    draft = sidecars.collect(source, scans(), columns, layout)
    draft.rows = draft.rows.with_columns(place=np.arange(len(draft.rows)))
    members = np.asarray(ranges).reshape(-1, 3)
    return draft.build(Files(tars[0].path.parent, [tar.stored for tar in tars], members, spool))


def _open_and_scan(columns: Columns, named: tuple[Tar, str]) -> Scanned:
    with open_archive(named[0]) as archive:
        return _scan(columns, *named, archive)


def _scan(columns: Columns, tar: Tar, name: str, archive: Archive) -> Scanned:
    words = [tar.path.parent.name.casefold(), *re.findall(r"[a-z]+", tar.path.name.casefold())]
    split = next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "train")
    scan = sidecars.Scan(columns, rejected=[(name, archive.damage)] if archive.damage else [])
    images = []
    for stem, parts in sidecars.group_samples((member.name, member) for member in archive.members).items():
        pictures = [member for extension, member in parts if extension in IMAGE_EXTENSIONS]
        if len(pictures) != 1:
            scan.rejected.append((f"{name}/{stem}", f"the sample has {len(pictures)} images"))
            continue
        contents = {
            extension: archive.read(member)
            for extension, member in parts
            if extension in sidecars.KINDS and member.size <= sidecars.MAX_LABEL_BYTES
        }
        top, slash, _ = stem.partition("/")
        own_split = SPLIT_NAMES.get(top.casefold(), split) if slash and split == "train" else split
        if scan.add(f"{name}/{pictures[0].name}", own_split, contents):
            images.append((pictures[0].offset, pictures[0].size))
    report = tar.path.parent / f"{tar.path.name.partition('.tar')[0]}.parquet"
    scan.rejected += sidecars.failed_downloads(report, name)
    return scan.close(), np.array(images, np.int64).reshape(-1, 2)
