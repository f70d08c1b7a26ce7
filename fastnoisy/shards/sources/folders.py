"""Class folders: SOURCE/CLASS/..., or SOURCE/SPLIT/CLASS/..."""

import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources.listing import SPLIT_NAMES, Listing, Row, build_listing

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "lost+found")


def read(source: Path) -> Listing:
    top = _subfolders(source)
    splits = {folder: SPLIT_NAMES[folder.name.casefold()] for folder in top if folder.name.casefold() in SPLIT_NAMES}
    others = [folder for folder in top if folder not in splits and any(_images(folder))]
    # A class may be called "train", as in CIFAR-100. A split's folder has folders in it.
    if others and not any(_subfolders(folder) for folder in splits):
        splits = {source: "train"}
    elif others:
        raise FastnoisyError(
            f"{source} mixes split folders ({next(iter(splits)).name}) with others ({others[0].name}). "
            "Move the others away, or name the folder that holds the class folders."
        )
    rows = []
    for folder, split in splits.items():
        rows += [
            Row(os.path.relpath(path, source), split, class_folder.name)
            for class_folder in _subfolders(folder)
            for path in _images(class_folder)
        ]
        if folder != source and (loose := next(_images(folder, deep=False), None)):
            raise FastnoisyError(f"{loose} is in no class folder. Move it into one. {_table_hint(source)}")
    if not rows:
        raise FastnoisyError(f"{source} has no class folders with images in them. {_table_hint(source)}")
    if len({row.given for row in rows}) == 1:
        raise FastnoisyError(f"{source} has only one class folder, {rows[0].given!r}. {_table_hint(source)}")
    return build_listing(source, source, rows)


def _table_hint(source: Path) -> str:
    table = next(iter(sorted(source.glob("*.csv"))), "labels.csv")
    return f"To read labels from a table, name it: fastnoisy shard {table} DATA"


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _CLUTTER


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not _is_clutter(entry.name))


def _images(folder: Path, *, deep: bool = True) -> Iterator[str]:
    """Yield the files that may be images: scraped ones often have no extension, or an odd one."""
    pending, seen = [folder], {folder.resolve()}
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if _is_clutter(entry.name):
                    continue
                if not entry.is_dir():
                    extension = os.path.splitext(entry.name)[1].lower()
                    if mimetypes.types_map.get(extension, "image/").startswith("image/"):
                        yield entry.path
                elif deep and (target := Path(entry).resolve()) not in seen:
                    seen.add(target)
                    pending.append(Path(entry))
