"""Parquet files that hold the images' bytes, as Hugging Face's `datasets` and img2dataset write them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.sources.listing import Columns, Listing, key_of, relative_names
from fastnoisy.shards.sources.names import IMAGE_EXTENSIONS, IMAGE_FOLDERS, split_folders, split_in
from fastnoisy.shards.sources.origins import NOWHERE, Files
from fastnoisy.shards.sources.spool import Spool
from fastnoisy.shards.sources.table import Part, combine, stated_splits
from fastnoisy.storage.parquet_reading import open_parquet, parquet_text
from fastnoisy.storage.text_table import TEXT, column_name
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
    spool = Spool()
    parts = []
    members = []
    count = 0
    for path, name in zip(paths, names, strict=True):
        with open_parquet(path) as file:
            if (field := _image_column(path, file.schema_arrow, columns)) is None:
                raise FastnoisyError(f"{path} has no column of images, unlike {paths[0]}. Move it away.")
            table = parquet_text(path, file)
            del table.columns[column_name(field.name)]
            own_paths = _own_paths(file, field)
            start = spool.size
            sizes = _unpack(path, file, field, spool)
        members.append(np.stack([np.zeros_like(sizes), start + sizes.cumsum() - sizes, sizes], 1))
        keys = [f"{name}/{row:06d}" for row in range(len(sizes))]
        places = list(range(count, count + len(sizes)))
        count += len(sizes)
        for row in np.flatnonzero(sizes == 0).tolist():
            if own_path := own_paths[row].as_py():  # `datasets` may refer to a file in place of holding it
                keys[row] = key_of(own_path)
                places[row] = NOWHERE
        split = split_in(name) or split_folders([path.parent.name]).get(path.parent.name)
        splits, has_split_column = stated_splits(path, table, split)
        parts.append((Part(path, table, keys, splits, has_split_column, places=places), own_paths))
    root = paths[0].parent
    draft = combine(source, root, [part for part, _ in parts], columns)
    own_paths = pa.chunked_array([chunk for _, paths in parts for chunk in paths.chunks], TEXT)
    if own_paths.null_count < len(own_paths):
        rows = pa.array([None if row.place == NOWHERE else row.place for row in draft.rows], pa.int64())
        draft.add_column("image_path", own_paths.take(rows))
    draft.layout = f"images in Parquet: {draft.layout}"
    return draft.build(Files(root, [spool.path], np.concatenate(members), spool))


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
        return pa.chunked_array([pa.nulls(file.metadata.num_rows, TEXT)])
    return pc.struct_field(file.read([f"{field.name}.path"], use_threads=False).column(0), "path").cast(TEXT)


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
