"""Parquet files that hold the images' bytes, as Hugging Face's `datasets` and img2dataset write them."""

from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.sources.listing import Columns, Listing, keys_of, relative_names
from fastnoisy.shards.sources.names import IMAGE_EXTENSIONS, IMAGE_FOLDERS, split_folders, split_in
from fastnoisy.shards.sources.origins import NOWHERE, Files
from fastnoisy.shards.sources.spool import Spool
from fastnoisy.shards.sources.table import Part, combine, stated_splits
from fastnoisy.storage import spilling
from fastnoisy.storage.parquet_reading import open_parquet, parquet_text
from fastnoisy.storage.text_table import TEXT, check_row_count, column_name
from fastnoisy.storage.texts import Texts
from fastnoisy.storage.urls import Place

_BATCH_BYTES = 4 * 2**20
"""Of the images that are in memory at once, judging by their mean size."""
_MOST_BATCH_ROWS = 1024
_USUAL_NAMES = IMAGE_FOLDERS | IMAGE_EXTENSIONS | {"bytes", "image_bytes"}


def holds_images(path: Place, columns: Columns) -> bool:
    with open_parquet(path) as file:
        return _image_column(path, file.schema_arrow, columns) is not None


def _image_column(path: Place, schema: pa.Schema, columns: Columns) -> pa.Field | None:
    """Other bytes, such as a hash beside a column of paths, are images only if they are named as such."""
    images = {}
    for field in schema:
        name = column_name(field.name)
        is_named = name in _USUAL_NAMES or name == column_name(columns.path or "")
        is_bytes = pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type)
        if (is_bytes and is_named) or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0):
            images[name] = field
    if columns.path:
        if images and column_name(columns.path) not in map(column_name, schema.names):
            raise FastnoisyError(f"{path}: {unknown('column', columns.path, images)}")
        return images.get(column_name(columns.path))
    if len(images) > 1:
        raise FastnoisyError(f"{path} has images in the columns {', '.join(images)}. Pick one with --path-column.")
    return next(iter(images.values()), None)


def read(source: Place, paths: list[Place], columns: Columns) -> Listing:
    """A sample's key is its file's name and its row's number, since the images' own names may repeat or be absent."""
    names = relative_names(paths)
    _refuse_several_sets(source, names)
    check_row_count(source, sum(_count_rows(path) for path in paths if isinstance(path, Path)))
    spool = Spool()
    own_paths = spilling.Spill()
    sizes = array("q")

    def read_part(path: Place, name: str) -> Part:
        with open_parquet(path) as file:
            if (field := _image_column(path, file.schema_arrow, columns)) is None:
                raise FastnoisyError(f"{path} has no column of images, unlike {paths[0]}. Move it away.")
            check_row_count(source, len(sizes) + file.metadata.num_rows)
            table = parquet_text(path, file)
            del table.columns[column_name(field.name)]
            own = _own_paths(file, field)
            own_sizes = _unpack(path, file, field, spool)
        own_paths.add(pa.table({"": own}))
        keys, is_referred = _keys(name, own, own_sizes)
        places = np.where(is_referred, NOWHERE, len(sizes) + np.arange(len(keys)))
        sizes.frombytes(own_sizes.tobytes())
        split = split_in(name) or split_folders([path.parent.name]).get(path.parent.name)
        splits, has_split_column = stated_splits(path, table, split)
        return Part(path, table, keys, splits, has_split_column, places=places)

    root = paths[0].parent
    draft = combine(source, root, map(read_part, paths, names), columns)
    own_paths.add(pa.table({"": pa.nulls(1, TEXT)}))  # for the rows whose place is NOWHERE
    cells = own_paths.finish().column(0)
    if cells.null_count < len(cells):
        draft.add_column("image_path", spilling.take_cells(cells, draft.rows.place % len(cells)))
    draft.layout = f"images in Parquet: {draft.layout}"
    members = np.zeros((len(sizes), 3), np.int64)
    members[:, 2] = sizes
    np.cumsum(members[:-1, 2], out=members[1:, 1])
    return draft.build(Files(root, [spool.path], members, spool))


def _count_rows(path: Place) -> int:
    with open_parquet(path) as file:
        return file.metadata.num_rows


def _keys(name: str, own_paths: pa.ChunkedArray, sizes: np.ndarray) -> tuple[Texts, np.ndarray]:
    """Return a file's keys, and which of them are paths: `datasets` may refer to a file in place of holding it."""
    keys = Texts.of(f"{name}/{row:06d}" for row in range(len(sizes)))
    is_referred = (sizes == 0) & spilling.computed(own_paths, lambda block: pc.not_equal(block, "").fill_null(False))
    if is_referred.any():
        referred = keys_of(Texts(spilling.take_cells(own_paths, np.flatnonzero(is_referred))))
        keys = (keys + referred).take(np.where(is_referred, len(keys) + is_referred.cumsum() - 1, np.arange(len(keys))))
    return keys, is_referred


def _refuse_several_sets(source: Place, names: list[str]) -> None:
    """A repository on the Hub may have a folder for each of several data sets, which it calls configurations."""
    folders = {
        "/".join(part for part in name.split("/")[:-1] if not split_in(part) and "=" not in part) for name in names
    }
    if len(folders) > 1:
        first, second, *_ = sorted(folder or "." for folder in folders)
        raise FastnoisyError(
            f"{source} has Parquet files in both {first} and {second}. Name the folder of one data set."
        )


def _own_paths(file: pq.ParquetFile, field: pa.Field) -> pa.ChunkedArray:
    if not pa.types.is_struct(field.type) or field.type.get_field_index("path") < 0:
        return spilling.nulls(file.metadata.num_rows, TEXT)
    spill = spilling.Spill()
    spill.add(pa.table({"": pa.nulls(0, TEXT)}))
    for batch in file.iter_batches(columns=[f"{field.name}.path"], use_threads=False):
        spill.add(pa.table({"": pc.struct_field(batch.column(0), "path").cast(TEXT)}))
    return spill.finish().column(0)


def _unpack(path: Place, file: pq.ParquetFile, field: pa.Field, spool: Spool) -> np.ndarray:
    """Copy the images to the spool, a few megabytes at a time, and return their sizes."""
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    packed = sum(group.column(n).total_compressed_size for group in groups for n in range(group.num_columns))
    mean = max((group.total_byte_size / max(group.num_rows, 1) for group in groups), default=0)
    batch_rows = int(np.clip(_BATCH_BYTES / max(mean, 1), 1, _MOST_BATCH_ROWS))
    is_struct = pa.types.is_struct(field.type)
    sizes = [np.empty(0, np.int64)]

    def chunks() -> Iterator[pa.Buffer]:
        wanted = f"{field.name}.bytes" if is_struct else field.name
        for batch in file.iter_batches(batch_rows, columns=[wanted], use_threads=False):
            images = pc.struct_field(batch.column(0), "bytes") if is_struct else batch.column(0)
            images = images.cast(pa.large_binary()).fill_null(b"")
            _, offsets, content = images.buffers()
            ends = np.frombuffer(offsets, np.int64)[images.offset : images.offset + len(images) + 1]
            sizes.append(np.diff(ends))
            if ends[-1] > ends[0]:
                yield content[ends[0] : ends[-1]]

    spool.append(path, packed, chunks())
    return np.concatenate(sizes)
