"""What an audit has found on each sample. The tables, the report and the review server all read it."""

import json
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.shards.format import ABSENT

KINDS = {
    "wrong_label": "Wrong label",
    "junk": "Junk",
    "unlabelled": "Unlabelled",
    "near_duplicate": "Near-duplicate",
    "conflicting_duplicate": "Duplicate with another label",
    "cross_split_duplicate": "Duplicate in another split",
    "blank": "Blank",
    "tiny": "Tiny",
    "dark": "Dark",
    "blurred": "Blurred",
}
"""The kinds of trouble, with their titles. Each has the bit of its place."""
KIND_BITS = {kind: 1 << place for place, kind in enumerate(KINDS)}
DUPLICATE_KINDS = ("near_duplicate", "conflicting_duplicate", "cross_split_duplicate")

SETTLED = ("", "verified", "reviewed", "junk", "dropped")
"""Why a sample needs no review, if it does not."""
OPEN, VERIFIED, REVIEWED, KNOWN_JUNK, DROPPED = range(len(SETTLED))

_METADATA = b"fastnoisy"
_FORMAT = 1


@dataclass(frozen=True)
class Findings:
    """Arrays by id, for the whole data set. Outside the audited split, only the labels and the duplicates are set."""

    about: dict[str, Any]
    """`classes`, `summary`, the `settings` that repeat the audit, the `dataset`'s identity and the audit's `stamp`."""
    split: np.ndarray
    """As it is stored, so that a dropped sample still has one."""
    is_audited: np.ndarray
    given: np.ndarray
    """The label that the sample came with, even if a review has made it junk."""
    label: np.ndarray
    """The best label that it has now."""
    settled: np.ndarray
    """A place in SETTLED."""
    suggested: np.ndarray
    """It is ABSENT for junk."""
    error: np.ndarray
    flagged: np.ndarray
    junk: np.ndarray
    certainty: np.ndarray
    """The probability of the likeliest answer, which is a class or junk."""
    review_value: np.ndarray
    kinds: np.ndarray
    """A sum of KIND_BITS."""
    group: np.ndarray
    """A number that near-duplicates share, or ABSENT."""

    def __len__(self) -> int:
        return len(self.split)

    @property
    def classes(self) -> list[str]:
        return self.about["classes"]

    @cached_property
    def names(self) -> np.ndarray:
        """The class names by number, and None at ABSENT."""
        return np.array([*self.classes, None], object)

    @cached_property
    def is_open(self) -> np.ndarray:
        return self.settled == OPEN

    @cached_property
    def is_judged(self) -> np.ndarray:
        """The samples that the noise rate is about."""
        return self.is_audited & (self.given != ABSENT) & (self.settled != DROPPED)

    @cached_property
    def was_wrong(self) -> np.ndarray:
        """The probability that the given label is wrong, which is 0 or 1 where the sample is settled."""
        return np.where(self.is_open, self.error, self.label != self.given)

    def has(self, *kinds: str) -> np.ndarray:
        """Return where a sample has any of these kinds of trouble."""
        return self.kinds & sum(KIND_BITS[kind] for kind in kinds) != 0

    def write(self, path: Path) -> None:
        columns = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "about"}
        metadata = {_METADATA: json.dumps({"format": _FORMAT, **self.about})}
        pq.write_table(pa.table(columns, metadata=metadata), path)

    @classmethod
    def read(cls, path: Path) -> "Findings | None":
        """Return None if the file is missing, damaged or of another release."""
        try:
            with pq.ParquetFile(path) as file:
                about = json.loads((file.schema_arrow.metadata or {}).get(_METADATA, "{}"))
                if about.pop("format", None) != _FORMAT:
                    return None
                table = file.read()
        except (OSError, ValueError):
            return None
        return cls(about, **{name: table[name].to_numpy() for name in table.column_names})


def kinds_in(bits: int) -> list[str]:
    return [kind for kind, bit in KIND_BITS.items() if bits & bit]
