"""Reading a user's features or probabilities from Parquet, .npz or .npy. No pickle is loaded."""

import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.table_reading import open_text
from fastnoisy.storage.urls import Place

_PATH_NAMES = ("path", "paths", "file_name", "file_names", "filename", "filenames", "files", "keys")
_CLASS_NAMES = ("classes", "class_names")
_MATRIX_NAMES = {
    "features": ("features", "embeddings", "embedding"),
    "probabilities": ("probabilities", "pred_probs", "probs"),
}
_ROWS_AT_ONCE = 8192


class Arrays(NamedTuple):
    matrix: np.ndarray
    paths: list[str] | None = None
    """Of the rows."""
    classes: list[str] | None = None
    """Of the columns."""


def read_arrays(file: Place, content: str) -> Arrays:
    """`content` is "features" or "probabilities"."""
    if not file.is_file():
        raise FastnoisyError(f"The file of {content} {file} does not exist.")
    stem, _, extension = file.name.rpartition(".")
    if extension.casefold() not in ("parquet", "pq", "npz", "npy"):
        raise FastnoisyError(f"{file} must be a .parquet, .npz or .npy file. For a tensor, use numpy.save.")
    try:
        with local_copy(file) as local:
            if extension.casefold() in ("parquet", "pq"):
                return _from_parquet(local, file, content)
            loaded = np.load(local, mmap_mode="r", allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return Arrays(loaded, _lines(file.parent / f"{stem}.txt"))
            with loaded:
                return _from_npz(loaded, file, content)
    except FastnoisyError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, pa.ArrowException) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise FastnoisyError(
                f"{file} holds Python objects, or is no NumPy file, and fastnoisy loads no pickle. "
                "Save numbers as a float array, and paths as numpy.array(paths, dtype=str)."
            ) from None
        raise FastnoisyError(f"{file} cannot be read ({error}). Write it again.") from None


def _lines(file: Place) -> list[str] | None:
    if not file.is_file():
        return None
    with open_text(file) as text:
        return [line.rstrip("\r\n") for line in text if line.strip()]


def _first(wanted: Collection[str], names: Collection[str]) -> str | None:
    return next((name for name in wanted if name in names), None)


def _from_npz(archive: np.lib.npyio.NpzFile, file: Place, content: str) -> Arrays:
    def texts(wanted: Collection[str]) -> list[str] | None:
        name = _first(wanted, archive.files)
        return None if name is None else archive[name].astype(str).ravel().tolist()

    others = [name for name in archive.files if name not in (*_PATH_NAMES, *_CLASS_NAMES)]
    name = others[0] if len(others) == 1 else _first(_MATRIX_NAMES[content], others)
    if name is None:
        raise FastnoisyError(
            f"{file} has no array called `{content}`, only {', '.join(archive.files) or 'nothing'}. "
            f"Save it with numpy.savez(FILE, {content}=..., paths=...)."
        )
    return Arrays(archive[name], texts(_PATH_NAMES), texts(_CLASS_NAMES))


def _from_parquet(local: Path, file: Place, content: str) -> Arrays:
    """The numbers are one column of lists, or else all the columns of floats."""
    with pq.ParquetFile(local) as table:
        schema = table.schema_arrow
        lists = [field.name for field in schema if hasattr(field.type, "value_field")]
        floats = [field.name for field in schema if pa.types.is_floating(field.type)]
        path_column = _first(_PATH_NAMES, schema.names)
        list_column = lists[0] if len(lists) == 1 else _first(_MATRIX_NAMES[content], lists)
        if path_column is None or (list_column is None and (lists or not floats)):
            raise FastnoisyError(
                f"{file} needs the columns `path` and `{content}`, with a list of numbers in each row, but has "
                f"{', '.join(schema.names[:12])}."
            )
        paths = table.read([path_column])[path_column].cast(pa.large_string()).fill_null("").to_pylist()
        matrix = np.empty((0, 0), np.float32)
        start = 0
        for batch in table.iter_batches(_ROWS_AT_ONCE, columns=[list_column] if list_column else floats):
            if list_column:
                rows = _list_rows(batch[list_column], matrix.shape[1], file)
            else:
                rows = np.stack([column.to_numpy(zero_copy_only=False) for column in batch.columns], 1)
            if not start:
                matrix = np.empty((len(paths), rows.shape[1]), np.float32)
            matrix[start : start + len(rows)] = rows
            start += len(rows)
    return Arrays(matrix, paths, None if list_column else floats)


def _list_rows(lists: pa.Array, width: int, file: Place) -> np.ndarray:
    """`width` is that of the rows before, or 0."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    if (lengths != (width or lengths[0])).any():
        raise FastnoisyError(f"The lists in {file} differ in length. Give each row the same number of values.")
    return lists.flatten().cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).reshape(len(lists), -1)
