"""MNIST and Fashion-MNIST: IDX files, plain or gzipped."""

import gzip
import math
import zlib

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources.listing import Columns, Draft, Listing, refuse_columns
from fastnoisy.shards.sources.origins import Arrays
from fastnoisy.shards.sources.rows import Row, Rows
from fastnoisy.storage.files import entries
from fastnoisy.storage.urls import Place


def read(source: Place, columns: Columns, workers: int) -> Listing | None:
    names = [name for name, size in entries(source).items() if size is not None]
    files = {name.removesuffix(".gz").replace(".", "-"): source / name for name in names}
    if "train-images-idx3-ubyte" not in files:
        return None
    refuse_columns(source, columns)
    rows: list[Row] = []
    pixels = []
    for split, prefix in (("train", "train"), ("test", "t10k")):
        pair = f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"
        if missing := [name for name in pair if name not in files]:
            raise FastnoisyError(f"{source} looks like MNIST, but lacks {missing[0]}.")
        images = _read_idx(files[pair[0]], 3)
        labels = _read_idx(files[pair[1]], 1)
        if len(images) != len(labels):
            raise FastnoisyError(f"{files[pair[0]]} has {len(images)} images, and {len(labels)} labels beside it.")
        pixels.append(images)
        for number, label in enumerate(map(str, labels.tolist())):
            rows.append(Row(f"{split}/{number:05d}", split, label, label if split == "test" else None, place=len(rows)))
    return Draft(Rows.of(rows), "MNIST's IDX files").build(Arrays(np.concatenate(pixels)))


def _read_idx(path: Place, axes: int) -> np.ndarray:
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path.name.endswith(".gz") else content
        magic, *shape = np.frombuffer(content, ">u4", 1 + axes).tolist()
        if magic != 0x800 + axes or len(content) != 4 * (1 + axes) + math.prod(shape):
            raise ValueError("its header does not match its length")
    except (ValueError, EOFError, OSError, zlib.error) as error:
        raise FastnoisyError(f"{path} is not a whole IDX file: {error}. Download it again.") from None
    return np.frombuffer(content, np.uint8, offset=4 * (1 + axes)).reshape(shape)
