"""The source's other columns. Each call of `shard` writes a Parquet file of them, apart from the index."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.storage.files import atomic, file_entry, local_copy
from fastnoisy.storage.spilling import write_parquet
from fastnoisy.storage.table_reading import column_name
from fastnoisy.storage.urls import Place


def write_columns(path: Place, table: pa.Table, first_id: int) -> dict[str, Any]:
    """Write the columns of the samples from `first_id` on, and return the manifest's entry."""
    with atomic(path) as temporary:
        write_parquet(table, temporary, compression="zstd", write_page_checksum=True)
        return file_entry(path.name, temporary) | {"first_id": first_id, "columns": table.column_names}


def column_names(manifest: dict[str, Any]) -> list[str]:
    """Return each column's name, spelt as in the first source that had it."""
    names: dict[str, str] = {}
    for entry in manifest.get("columns", []):
        for name in entry["columns"]:
            names.setdefault(column_name(name), name)
    return list(names.values())


def spelling_in(names: list[str], name: str) -> str | None:
    """Return which of `names` is `name`, but for letter case, spaces and hyphens."""
    return name if name in names else next((each for each in names if column_name(each) == column_name(name)), None)


def read_column(folder: Place, manifest: dict[str, Any], name: str, samples: int) -> pa.ChunkedArray:
    """Return a column's text for each id. It is null where the cell was empty, or the sample's source lacked it."""
    names = column_names(manifest)
    if not names:
        raise FastnoisyError(
            f"{folder} has no column {name!r}, nor any other of its source. `shard` keeps the columns of a table, "
            "apart from the paths, the labels and the split."
        )
    if spelling_in(names, name) is None:
        raise FastnoisyError(f"{folder}: {unknown('column', name, names)}")
    chunks = []
    filled = 0
    for entry in manifest["columns"]:
        if (spelling := spelling_in(entry["columns"], name)) is not None:
            values = _read_file(folder / entry["name"], spelling)
            chunks += [pa.nulls(entry["first_id"] - filled, pa.large_string()), *values.chunks]
            filled = entry["first_id"] + len(values)
    chunks.append(pa.nulls(max(samples - filled, 0), pa.large_string()))
    return pa.chunked_array(chunks)[:samples]


def _read_file(path: Place, name: str) -> pa.ChunkedArray:
    try:
        with local_copy(path) as local, pq.ParquetFile(local, page_checksum_verification=True) as file:
            return file.read([name])[name].cast(pa.large_string())
    except (OSError, pa.ArrowException) as error:
        raise FastnoisyError(f"{path} cannot be read ({error}). Restore it from a copy.") from error
