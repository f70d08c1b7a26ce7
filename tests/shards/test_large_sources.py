"""A source of many blocks gives the data set that it gives in one, and one past the limit is refused unread."""

import io
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_files, write_tar
from PIL import Image
from source_trees import described, listing_of

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.shards.sources import read_source, walking
from fastnoisy.shards.sources.listing import Columns
from fastnoisy.storage import spilling, table_reading, text_table

NUMBERS = np.random.default_rng(0).permutation(40).tolist()


def photo(number):
    """From 30 on, the photos are copies of the first: exact ones, and then re-encoded ones."""
    blobs = np.random.default_rng(number % 30).integers(30, 226, (6, 6, 3), np.uint8)
    image = Image.fromarray(blobs).resize((40, 32), Image.Resampling.BICUBIC)
    image.save(out := io.BytesIO(), "JPEG", quality=90 if number < 35 else 80)
    return out.getvalue()


def fields(number):
    split = "test" if number in (1, 6, 20) else "train"
    return {"label": f"c{number % 3}" if number % 11 else "N/A", "split": split, "shop": f"s{number % 15}"}


def write_table(folder):
    lines = [",".join([str(number), *fields(number).values()]) for number in [*NUMBERS, 7, 99]]
    images = {f"photos/{number}.jpg": photo(number) for number in [*NUMBERS, 50]}
    return write_files(folder, images | {"labels.csv": "\n".join(["id,label,split,shop", *lines])}) / "labels.csv"


def write_folders(folder):
    return write_files(folder, {f"{fields(n)['split']}/c{n % 3}/{n}.jpg": photo(n) for n in NUMBERS})


def write_lists(folder):
    lists = {f"info/train_filelist_{k}.txt": "\n".join(f"{n}.jpg {n % 3}" for n in NUMBERS[k::2]) for k in (0, 1)}
    return write_files(folder, lists | {f"{number}.jpg": photo(number) for number in NUMBERS})


def samples(numbers):
    return {f"{n}.jpg": photo(n) for n in numbers} | {f"{n}.json": json.dumps(fields(n)).encode() for n in numbers}


def write_tars(folder):
    for part in range(3):
        write_tar(folder / f"{part}.tar", samples(NUMBERS[part::3]))
    return folder


def write_parquet(folder):
    folder.mkdir()
    for part in range(3):
        rows = [{"image": {"bytes": photo(n), "path": f"{n}.jpg"}, **fields(n)} for n in NUMBERS[part::3]]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{part}.parquet")
    return folder


def write_sidecars(folder):
    return write_files(folder, samples(NUMBERS))


def written(data):
    """Return what the files hold. The blocks decide the Parquet files' row groups, and so their checksums."""
    tables = {path.name: pq.read_table(path).to_pydict() for path in data.glob("*.parquet")}
    return tables | {path.name: path.read_bytes() for ending in ("tar", "jsonl") for path in data.glob(f"*.{ending}")}


@pytest.mark.parametrize("write", [write_table, write_folders, write_lists, write_tars, write_parquet, write_sidecars])
def test_the_size_of_a_block_changes_nothing(tmp_path, monkeypatch, capsys, write):
    source = write(tmp_path / "source")
    options = {"val_fraction": 0.2, "workers": 1} | ({"group_column": "shop"} if write is write_table else {})
    outcomes = []
    for name, block in (("whole", 1000), ("spilled", 7)):
        monkeypatch.setattr(spilling, "BLOCK_ROWS", block)
        monkeypatch.setattr(walking, "_ENTRIES_AT_ONCE", block)
        fastnoisy.shard(source, tmp_path / name, **options)
        for prefix in ("", "again/"):
            report = fastnoisy.shard(source, tmp_path / name, append=True, key_prefix=prefix, workers=1)
        messages = capsys.readouterr().err.replace(str(tmp_path / name), "DATA")
        outcomes.append((report, messages, written(tmp_path / name)))
    assert outcomes[0] == outcomes[1]
    assert report["duplicates"]["groups"] >= 15


def test_a_row_costs_no_python_object(tmp_path, monkeypatch):
    monkeypatch.setattr(spilling, "BLOCK_ROWS", 2000)
    table = {"path": [f"{n * 7919 % 40_000}.jpg" for n in range(40_000)], "label": np.arange(40_000) % 5}
    pq.write_table(pa.table(table), tmp_path / "labels.parquet")
    write_files(tmp_path, dict.fromkeys(table["path"][::1251], ""))
    read_source(tmp_path / "labels.parquet", Columns())  # which makes the imports
    tracemalloc.start()
    listing = read_source(tmp_path / "labels.parquet", Columns())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * len(listing.keys)


def test_a_data_set_in_a_crowded_folder_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(walking, "_ENTRIES_AT_ONCE", 1)
    listing = listing_of(tmp_path, "a/1.jpg b/2.jpg data/3.jpg data/4.jpg", {"data/.unfinished": ""})
    assert described(listing) == "a/1.jpg train a, b/2.jpg train b"


@pytest.mark.parametrize("write", [write_table, write_folders, write_lists, write_tars, write_parquet])
def test_too_many_rows_are_refused_before_anything_is_written(tmp_path, monkeypatch, write):
    for module in (text_table, table_reading):
        monkeypatch.setattr(module, "MAX_ROWS", 18)
    with pytest.raises(FastnoisyError, match=r"the limit is 18\. Divide it"):
        fastnoisy.shard(write(tmp_path / "source"), tmp_path / "data", workers=1)
    assert not list((tmp_path / "data").glob("*.tar"))


def test_an_append_cannot_pass_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text_table, "MAX_ROWS", 60)
    source = write_folders(tmp_path / "source")
    fastnoisy.shard(source, tmp_path / "data", workers=1)
    with pytest.raises(FastnoisyError, match="has 80 rows"):
        fastnoisy.shard(source, tmp_path / "data", append=True, key_prefix="new/")
