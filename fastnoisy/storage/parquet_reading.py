"""Reading a user's Parquet file, with the class names that Hugging Face keeps in it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.text_table import TEXT, NotATableError, TextTable, column_name, not_one_value, text_array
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
    table = TextTable(np.arange(1, file.metadata.num_rows + 1))
    class_lists = _class_lists(file.schema_arrow)
    for column in file.schema_arrow:
        name = column_name(column.name)
        if pa.types.is_nested(column.type) or "binary" in str(column.type) or "extension" in str(column.type):
            table.add(source, column.name, pa.chunked_array([pa.nulls(len(table.lines), TEXT)]))
            table.faults[name] = not_one_value(f"{source}, column {column.name}", str(column.type))
            continue
        cells = file.read([column.name], use_threads=False).column(0)
        if column.name in class_lists and pa.types.is_integer(cells.type):
            table.class_lists[name] = class_lists[column.name]
            if (pc.max(cells).as_py() or 0) >= len(table.class_lists[name]):
                raise FastnoisyError(f"{source}: the column {column.name} has numbers past its list of class names.")
            cells = text_array(table.class_lists[name]).take(pc.if_else(pc.less(cells, 0), None, cells))
        elif pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        elif pa.types.is_boolean(cells.type):
            cells = pc.if_else(cells, "True", "False")
        table.add(source, column.name, cells.cast(TEXT))
    return table


def _class_lists(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names that Hugging Face's `datasets` keeps in the schema, by column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: list(map(str, kind["names"])) for name, kind in features.items() if "names" in kind}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
