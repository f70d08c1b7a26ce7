"""Telling the folders that fastnoisy has written from a source's, since people keep them side by side."""

import json
from collections.abc import Collection

from fastnoisy.shards.format import MANIFEST, UNFINISHED
from fastnoisy.storage.urls import Place

RECORDS = (MANIFEST, "run.json", "audit.json", "config.json")
"""Of a data set, a run, an audit and an export."""
OWN_NAMES = frozenset((UNFINISHED, *RECORDS))
"""A folder with none of these is not ours."""
_MARKS = {"fastnoisy", "issues_sha256"}
"""The fields by which an export's and an audit's record are known. The others name their format."""


def is_own_folder(folder: Place, names: Collection[str]) -> bool:
    """`names` are those of the files in it."""
    return UNFINISHED in names or any(_is_own_record(folder / name) for name in RECORDS if name in names)


def own_names(folder: Place) -> list[str]:
    """Return the names that matter to `is_own_folder`, without listing the folder."""
    return [name for name in OWN_NAMES if (folder / name).exists()]


def _is_own_record(path: Place) -> bool:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    if not isinstance(record, dict):
        return False
    return str(record.get("format")).startswith("fastnoisy-") or not _MARKS.isdisjoint(record)
