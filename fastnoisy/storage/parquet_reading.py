"""Reading a user's Parquet file, with the class names that Hugging Face keeps in it."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.spilling import nulls, spilled
from fastnoisy.storage.text_table import (
    TEXT,
    NotATableError,
    TextTable,
    check_row_count,
    column_name,
    not_one_value,
    text_array,
    trimmed,
)
from fastnoisy.storage.urls import Place

PARQUET_ENDINGS = (".parquet", ".pq")


@contextmanager
def open_parquet(source: Place) -> Iterator[pq.ParquetFile]:
    """Open it for reading a page at a time. By default pyarrow loads whole row groups, of any size."""
    with local_copy(source) as local:
        try:
            with pq.ParquetFile(local, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, OSError) and error.errno is not None:  # pyarrow's own have no number
                raise
            raise NotATableError(f"{source} is not a whole Parquet file: {error}") from None


def parquet_text(source: Place, file: pq.ParquetFile) -> TextTable:
    """Read the columns of text and numbers. Lists and bytes, which may be huge, are left unread."""
    check_row_count(source, file.metadata.num_rows)
    table = TextTable(np.arange(1, file.metadata.num_rows + 1, dtype=np.int32))
    schema = file.schema_arrow
    plain = {column.name: column.type for column in schema if _is_plain(column.type)}
    class_lists = {
        name: classes
        for name, classes in _class_lists(schema).items()
        if name in plain and pa.types.is_integer(plain[name])
    }

    def as_text(batch: pa.RecordBatch) -> pa.Table:
        columns = {}
        for name, cells in zip(batch.schema.names, batch.columns, strict=True):
            if name in plain and name not in columns and _is_plain(cells.type):
                columns[name] = _as_text(source, name, cells, class_lists.get(name))
        return pa.table(columns)

    batches = file.iter_batches(columns=list(plain), use_threads=False) if plain else []
    empty = pa.schema(dict.fromkeys(plain, TEXT)).empty_table()
    texts = spilled(itertools.chain([empty], map(as_text, batches)))
    for column in schema:
        name = column_name(column.name)
        if _is_plain(column.type):
            table.add(source, column.name, texts[column.name])
        else:
            table.add(source, column.name, nulls(len(table.lines), TEXT))
            table.faults[name] = not_one_value(f"{source}, column {column.name}", str(column.type))
        if column.name in class_lists:
            table.class_lists[name] = class_lists[column.name]
    return table


def _is_plain(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or "binary" in str(kind) or "extension" in str(kind))


def _as_text(source: Place, name: str, cells: pa.Array, classes: list[str] | None) -> pa.Array:
    if classes is not None:
        if (pc.max(cells).as_py() or 0) >= len(classes):
            raise FastnoisyError(f"{source}: the column {name} has numbers past its list of class names.")
        cells = text_array(classes).take(pc.if_else(pc.less(cells, 0), None, cells))
    elif pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    elif pa.types.is_boolean(cells.type):
        cells = pc.if_else(cells, "True", "False")
    return trimmed(cells.cast(TEXT))


def _class_lists(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names that Hugging Face's `datasets` keeps in the schema, by column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: list(map(str, kind["names"])) for name, kind in features.items() if "names" in kind}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
