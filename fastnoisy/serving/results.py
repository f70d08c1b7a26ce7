"""What `predict` has found, a batch at a time: as bytes for other ranks and for a restart, and as the output's rows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastnoisy.serving.inputs import Item

_DECIMALS = 6
"""About what float32 holds."""
_SCHEMA = pa.schema(
    {
        "number": pa.int64(),
        "stamp": pa.string(),
        "labels": pa.list_(pa.int32()),
        "probabilities": pa.list_(pa.float32()),
        "errors": pa.list_(pa.string()),
    }
)


class BatchResult(NamedTuple):
    number: int
    stamp: str
    """It changes when the batch's inputs do."""
    labels: np.ndarray
    """Each image's likeliest classes, in a row. An image with an error has zeros."""
    probabilities: np.ndarray
    errors: pa.Array
    """For each image, why it could not be read, or null."""


def to_bytes(results: Iterable[BatchResult]) -> bytes:
    flat = [each._replace(labels=each.labels.ravel(), probabilities=each.probabilities.ravel()) for each in results]
    table = pa.table({name: [getattr(each, name) for each in flat] for name in _SCHEMA.names}, _SCHEMA)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, _SCHEMA) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


def from_bytes(content: bytes) -> list[BatchResult]:
    results = []
    for number, stamp, *lists, errors in zip(*pa.ipc.open_stream(content).read_all().columns, strict=True):
        labels, probabilities = (each.values.to_numpy().reshape(len(errors), -1) for each in lists)
        results.append(BatchResult(number.as_py(), stamp.as_py(), labels, probabilities, errors.values))
    return results


def output_schema(top: int) -> pa.Schema:
    """Return the columns of an output with the `top` likeliest classes."""
    text, number = pa.string(), pa.float64()
    columns = {"path": text, "label": text, "probability": number, "given_label_used": text, "error": text}
    for place in range(2, top + 1):
        columns |= {f"label_{place}": text, f"probability_{place}": number}
    return pa.schema(columns)


def output_rows(result: BatchResult, items: Sequence[Item], classes: pa.Array) -> pa.Table:
    has_failed = result.errors.is_valid().to_numpy(zero_copy_only=False)
    columns = {
        "path": [item.path.encode(errors="backslashreplace").decode() for item in items],
        "given_label_used": pa.array([item.given for item in items], pa.string(), mask=has_failed),
        "error": result.errors,
    }
    probabilities = result.probabilities.astype(np.float64).round(_DECIMALS)
    top = result.labels.shape[1]
    for place in range(top):
        suffix = f"_{place + 1}" if place else ""
        columns[f"label{suffix}"] = classes.take(pa.array(result.labels[:, place], mask=has_failed))
        columns[f"probability{suffix}"] = pa.array(probabilities[:, place], mask=has_failed)
    return pa.table(columns, output_schema(top))
