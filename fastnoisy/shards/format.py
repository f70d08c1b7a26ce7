"""Names and types of the on-disk format, which docs/data.md describes."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import xxhash

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards import fingerprints
from fastnoisy.storage.files import file_entry, read_json
from fastnoisy.storage.urls import Place

FORMAT = "fastnoisy-shards"
FORMAT_VERSION = 3

MANIFEST = "manifest.json"
INDEX = "index.parquet"
QUARANTINE = "quarantine.jsonl"
DUPLICATES = "duplicates.jsonl"
LEAKS = "leaks.jsonl"
UNFINISHED = ".unfinished"

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(len(SPLITS))
LEFT_OUT = -1
"""The split of a sample that is in none."""
ABSENT = -1
"""A missing label in memory. On disk it is null."""
JUNK = -2
"""In a source's labels and in decisions: the image is in none of the classes. `Labels` has a flag for it instead."""

MAX_CLASSES = 100_000
_LONGEST_FOOTER = 2**28
"""Bytes. The largest index has a few MB, and a damaged length must not read the whole file into memory."""

INDEX_SCHEMA = pa.schema(
    [
        ("key", pa.large_string()),
        ("id", pa.int64()),
        ("shard", pa.int32()),
        ("offset", pa.int64()),
        ("length", pa.int32()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("split", pa.int8()),
        ("given", pa.int32()),
        ("verified", pa.int32()),
        ("oracle", pa.int32()),
        ("digest", pa.int64()),
        ("group", pa.int64()),
        ("fingerprint", pa.binary(fingerprints.LENGTH * fingerprints.DTYPE.itemsize)),
    ]
)
JUNK_COLUMN = "junk"
"""The index has it only if some sample came as junk."""
JOINED_GROUP_COLUMN = "joined_group"
"""The index has it only with --group-column. `group` has the copies alone."""


def renumbering(numbers: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the table in which labels look up their new `numbers`. JUNK and ABSENT find themselves at its end."""
    return np.array([*numbers, JUNK, ABSENT], np.int32)


def digest_of(encoded: bytes | memoryview) -> int:
    """Return 63 bits of an image's XXH3."""
    return xxhash.xxh3_64_intdigest(encoded) >> 1


def fingerprint_column(rows: np.ndarray) -> pa.Array:
    kind = INDEX_SCHEMA.field("fingerprint").type
    return pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(np.ascontiguousarray(rows))])


def fingerprint_rows(column: pa.ChunkedArray) -> np.ndarray:
    array = column.combine_chunks()
    rows = np.frombuffer(
        array.buffers()[1] or b"", fingerprints.DTYPE, (array.offset + len(array)) * fingerprints.LENGTH
    )
    return rows.reshape(-1, fingerprints.LENGTH)[array.offset :]


def index_entry(name: str, path: Path) -> dict[str, Any]:
    """Return the manifest's entry for an index that was written with `write_page_checksum=True`.

    With the footer's checksum beside the pages' own, a reader can check just the columns that it reads.
    """
    with path.open("rb") as file:
        return file_entry(name, path) | {"footer_sha256": footer_sha256(file)}


def footer_sha256(file: BinaryIO) -> str:
    """A Parquet file ends with its footer, the footer's length in 4 bytes, and a mark of 4 bytes."""
    end = file.seek(0, os.SEEK_END)
    file.seek(max(end - 8, 0))
    length = int.from_bytes(file.read(4), "little")
    file.seek(max(end - 8 - min(length, _LONGEST_FOOTER), 0))
    return hashlib.sha256(file.read()).hexdigest()


def read_manifest(folder: Place) -> dict[str, Any]:
    if not folder.is_dir():
        raise FastnoisyError(f"There is no data set at {folder}. Make one with `fastnoisy shard SOURCE DATA`.")
    if not (folder / MANIFEST).is_file():
        raise FastnoisyError(
            f"{folder} has no {MANIFEST}: it is not a data set, or its sharding did not finish. "
            "Make one with `fastnoisy shard SOURCE DATA`."
        )
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise FastnoisyError(f"{folder / MANIFEST} was not written by fastnoisy. Run `fastnoisy shard SOURCE DATA`.")
    if manifest["format_version"] > FORMAT_VERSION:
        raise FastnoisyError(
            f"{folder} has format version {manifest['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade fastnoisy."
        )
    return manifest
