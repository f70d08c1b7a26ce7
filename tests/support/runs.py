"""Tiny data sets and runs."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from helpers import TINY, weights, write_table

import fastnoisy
from fastnoisy.storage.files import file_entry


def train(data, run, **options):
    return fastnoisy.train(data, run, **(TINY | options))


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def make_data(folder, rows, **options):
    fastnoisy.shard(write_table(folder / "source", rows), folder / "data", **options)
    return folder / "data"


def with_column(data, copy, name, change):
    """Copy a data set, with one column of its index changed."""
    shutil.copytree(data, copy)
    index = pq.read_table(copy / "index.parquet")
    column = pa.array(change(index[name].to_pylist()), index[name].type)
    pq.write_table(index.set_column(index.schema.get_field_index(name), name, column), copy / "index.parquet")
    manifest = json.loads((copy / "manifest.json").read_text()) | {
        "index": file_entry("index.parquet", copy / "index.parquet")
    }
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy
