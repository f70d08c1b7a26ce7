"""Spilled tables and texts do what Python's lists do, at any size of block."""

import errno
import tempfile
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastnoisy import FastnoisyError
from fastnoisy.shards.sources.listing import key_of, keys_of
from fastnoisy.shards.sources.names import extension_of
from fastnoisy.storage import spilling
from fastnoisy.storage.texts import NOT_FOUND, Texts

BLOCKS = st.sampled_from([1, 3, 8, 1000])
PATHS = st.lists(st.text("ab/.\\é\udcff\U0001f600", max_size=4), max_size=30)


@given(block=BLOCKS, rows=st.lists(st.integers(0, 19), max_size=40))
def test_take_gives_the_rows_in_the_order_asked(block, rows):
    table = pa.table({"number": range(20), "text": [str(n) if n % 3 else None for n in range(20)]})
    with patch.object(spilling, "BLOCK_ROWS", block):
        whole = spilling.spilled([table[:7], table[7:7], table[7:]])
        assert spilling.take(whole, np.array(rows, np.int64)).equals(table.take(pa.array(rows, pa.int64())))


def test_a_long_table_takes_no_memory_and_a_column_may_come_late(monkeypatch):
    monkeypatch.setattr(spilling, "BLOCK_ROWS", 1000)
    before = pa.total_allocated_bytes()
    table = spilling.spilled(pa.table({name: ["x" * 100] * 1500}) for name in "aaab")
    assert pa.total_allocated_bytes() - before < 100_000 < table.nbytes / 6
    assert (table["a"].null_count, table["b"].null_count, table["b"][4500].as_py()) == (1500, 4500, "x" * 100)


def test_a_full_disk_names_the_remedy(monkeypatch):
    def fail(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spilling, "BLOCK_ROWS", 2)
    monkeypatch.setattr(tempfile, "TemporaryFile", fail)
    assert list(Texts.of("ab")) == ["a", "b"]
    with pytest.raises(FastnoisyError, match="Set TMPDIR"):
        Texts.of("abc")


@given(block=BLOCKS, paths=PATHS, others=PATHS)
def test_texts_sort_and_search_as_lists_do(block, paths, others):
    with patch.object(spilling, "BLOCK_ROWS", block):
        texts = Texts.of(paths)
        assert list(texts + Texts.of(others)) == paths + others
        assert texts.order().tolist() == sorted(range(len(paths)), key=paths.__getitem__)
        assert list(texts.sorted().filter(~texts.sorted().repeats())) == sorted(set(paths))
        places = [others.index(path) if path in others else NOT_FOUND for path in paths]
        assert texts.index_in(Texts.of(others)).tolist() == places


@given(block=BLOCKS, paths=PATHS)
def test_texts_take_paths_apart_as_strings_do(block, paths):
    with patch.object(spilling, "BLOCK_ROWS", block):
        texts = Texts.of(paths)
        folders, homes = texts.folders
        assert [folders[home] for home in homes] == [path.rpartition("/")[0] for path in paths]
        has_extension = texts.test_endings(lambda ending: extension_of(ending) == "a")
        assert has_extension.tolist() == [extension_of(path) == "a" for path in paths]
        assert texts.is_unicode().tolist() == ["\udcff" not in path for path in paths]
        assert [keys_of(Texts.of([path]))[0] for path in paths] == list(map(key_of, paths))
