"""Reporting the groups of copies, and the samples that left their split for being one."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from fastnoisy.shards.format import DUPLICATES, LEAKS, LEFT_OUT, SPLITS
from fastnoisy.shards.leaks import Leak
from fastnoisy.storage.files import read_json_lines, write_json_lines
from fastnoisy.storage.spilling import as_array, taken
from fastnoisy.storage.urls import Place


def report_duplicates(
    folder: Place, index: pa.Table, classes: list[str], leaks: list[Leak], *, earlier: bool
) -> dict[str, int]:
    """Write the groups of several samples, and the leaks. Return their counts."""
    numbers = as_array(index["group"])
    ids = np.flatnonzero(index["split"].to_numpy() != LEFT_OUT)
    ids = ids[np.argsort(numbers[ids], kind="stable")]
    same = numbers[ids[1:]] == numbers[ids[:-1]]
    ids = ids[np.append(same, False) | np.insert(same, 0, False)]
    counts = {"groups": 0, "samples": len(ids), "conflicting": 0}

    def groups() -> Iterator[dict[str, Any]]:
        blocks = taken(index.select(["group", "key", "split", "given", "verified"]), ids)
        rows = (row for block in blocks for batch in block.to_batches(10_000) for row in batch.to_pylist())
        for _, group in itertools.groupby(rows, lambda row: row["group"]):
            samples = [_describe(row, classes) for row in group]
            conflicting = len({sample["label"] for sample in samples} - {None}) > 1
            counts["groups"] += 1
            counts["conflicting"] += conflicting
            yield {"conflicting": conflicting, "samples": samples}

    write_json_lines(folder / DUPLICATES, groups())
    lines = {line["path"]: {"left": "train"} | line for line in read_json_lines(folder / LEAKS)} if earlier else {}
    lines |= {leak.path: _line(leak) for leak in leaks}
    write_json_lines(folder / LEAKS, (lines[path] for path in sorted(lines)))
    return counts | {f"left_{split}": sum(line["left"] == split for line in lines.values()) for split in SPLITS[:2]}


def _line(leak: Leak) -> dict[str, str]:
    relation = "same_group_as" if leak.cause == "group" else "same_as"
    return {"path": leak.path, relation: leak.same_as, "left": leak.left}


def _describe(row: dict[str, Any], classes: list[str]) -> dict[str, str | None]:
    label = row["given"] if row["verified"] is None else row["verified"]
    return {"path": row["key"], "split": SPLITS[row["split"]], "label": None if label is None else classes[label]}
