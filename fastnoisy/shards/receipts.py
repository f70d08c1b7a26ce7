"""The receipt beside each new shard, with which a restarted job, or another rank, need not pack it again."""

import io
import json
import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastnoisy.shards.format import INDEX_SCHEMA, fingerprint_column
from fastnoisy.storage.files import atomic
from fastnoisy.storage.spilling import Spill
from fastnoisy.storage.urls import Place, concurrently

PLACE_COLUMNS = ("row", "offset", "length", "width", "height", "digest", "given")
_SCHEMA = pa.schema([("row", pa.int64()), *map(INDEX_SCHEMA.field, (*PLACE_COLUMNS[1:], "shard", "fingerprint"))])
_READ_AT_ONCE = 64
"""Receipts, of about 200 kB each."""


class Task(NamedTuple):
    name: str
    rows: np.ndarray
    """Of the listing."""


class Receipt(NamedTuple):
    places: np.ndarray
    """PLACE_COLUMNS for each stored sample."""
    fingerprints: np.ndarray
    entry: dict[str, Any] | None
    """The manifest's entry, or None if no image was stored and there is no file."""
    quarantined: list[tuple[str, str]]
    leaked: list[tuple[str, int]]
    """The key of each training image that val or test has too, and the digest that it has there."""
    stamp: str


class Receipts(NamedTuple):
    """Those of many tasks, as one."""

    samples: pa.Table
    """PLACE_COLUMNS, `fingerprint`, and `shard`, which is a place among the entries. It may be spilled to disk."""
    entries: list[dict[str, Any]]
    quarantined: list[tuple[str, str]]
    leaked: list[tuple[str, int]]


def receipt_name(task: Task) -> str:
    return f".{task.name}.receipt"


def write_receipt(folder: Place, task: Task, receipt: Receipt) -> None:
    with atomic(folder / receipt_name(task)) as temporary, temporary.open("wb") as file:
        np.save(file, receipt.places)
        np.save(file, receipt.fingerprints)
        file.write(json.dumps(receipt[2:]).encode())


def read_receipt(folder: Place, task: Task) -> Receipt:
    content = io.BytesIO((folder / receipt_name(task)).read_bytes())
    places, fingerprints = (np.load(content, allow_pickle=False) for _ in range(2))
    return Receipt(places, fingerprints, *json.loads(content.read()))


def read_receipts(folder: Place, tasks: list[Task]) -> Receipts:
    samples = Spill()
    samples.add(_SCHEMA.empty_table())
    entries: list[dict[str, Any]] = []
    quarantined = []
    leaked = []
    for start in range(0, len(tasks), _READ_AT_ONCE):
        receipts = concurrently(partial(read_receipt, folder), tasks[start : start + _READ_AT_ONCE])
        shards = []
        for receipt in receipts:
            shards.append(np.full(len(receipt.places), len(entries)))
            if receipt.entry:
                entries.append(receipt.entry)
            quarantined += [(key, sys.intern(reason)) for key, reason in receipt.quarantined]
            leaked += receipt.leaked
        places = np.concatenate([receipt.places for receipt in receipts])
        fingerprints = fingerprint_column(np.concatenate([receipt.fingerprints for receipt in receipts]))
        samples.add(pa.table([*places.T, np.concatenate(shards), fingerprints], schema=_SCHEMA))
    return Receipts(samples.finish(), entries, quarantined, leaked)
