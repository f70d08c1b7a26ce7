"""What every source is read into: paths with their labels and splits."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import ABSENT, MAX_CLASSES, SPLITS

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Row(NamedTuple):
    """One sample. The labels are class names."""

    key: str
    split: str
    given: str | None
    verified: str | None = None


@dataclass(frozen=True)
class Listing:
    root: Path
    classes: list[str]
    keys: list[str]
    split: np.ndarray
    given: np.ndarray
    verified: np.ndarray
    oracle: np.ndarray
    rejected: list[tuple[str, str]]
    """Keys that are quarantined unread, with the reasons."""


def build_listing(source: Path, root: Path, rows: Iterable[Row], classes: list[str] | None = None) -> Listing:
    """Number the classes, by name unless the source fixes their order, and sort the rows by key."""
    usable, rejected = [], []
    for row in sorted(rows, key=lambda row: row.key):
        if row.given is None and row.verified is None:
            rejected.append((row.key, "it has no label"))
        elif row.key.encode(errors="replace").decode() != row.key:
            rejected.append((row.key, "its name is not valid UTF-8"))
        else:
            usable.append(row)
    if not usable:
        raise FastnoisyError(f"{source} lists no image with a label.")
    if classes is None:
        classes = sorted({name for row in usable for name in (row.given, row.verified) if name is not None})
        if all(name.isdecimal() for name in classes):
            classes.sort(key=int)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise FastnoisyError(
            f"A data set needs 2 to {MAX_CLASSES} classes, and {source} has {len(classes)} ({classes[0]!r} is the "
            "first). Use one folder for each class, or name a label table and its label column."
        )
    numbers: dict[str | None, int] = {None: ABSENT} | {name: number for number, name in enumerate(classes)}
    return Listing(
        root=root,
        classes=classes,
        keys=[row.key for row in usable],
        split=np.array([SPLITS.index(row.split) for row in usable], np.int8),
        given=np.array([numbers[row.given] for row in usable], np.int32),
        verified=np.array([numbers[row.verified] for row in usable], np.int32),
        oracle=np.full(len(usable), ABSENT, np.int32),
        rejected=rejected,
    )


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise FastnoisyError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None
