"""Arrays that a node's processes share."""

import errno
import gc
import os
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastnoisy import FastnoisyError
from fastnoisy.storage import arrays, room

id_lists = st.sets(st.integers(0, 60)).map(lambda ids: np.array(sorted(ids), np.int64))


@pytest.fixture(scope="module", autouse=True)
def everything_is_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "SMALLEST_SHARED", 0)
        patch.setattr(arrays, "BLOCK", 16)
        yield


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Lists the node's files."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: [path for path in tmp_path.glob("fastnoisy-arrays-*/*") if path.name != "lock"]


def counting(key="key", start=0):
    return arrays.shared(key, 40, np.int32, lambda: np.split(np.arange(start, start + 40), 4))


@given(first=id_lists, second=id_lists)
def test_lists_of_ids_combine_as_sets_do(first, second):
    assert arrays.union(first, second).tolist() == sorted({*first, *second})
    assert arrays.difference(first, second).tolist() == sorted({*first} - {*second})
    assert arrays.filtered(first, lambda ids: ids % 3 == 0).tolist() == [n for n in first if n % 3 == 0]
    assert arrays.count_where(61, arrays.member_of(first)) == len(first)
    assert (arrays.among(second << 4)(first << 4) == np.isin(first, second)).all()


def test_an_array_is_built_once_and_its_file_goes_with_its_last_user(files):
    first = counting()
    second = arrays.shared("key", 40, np.int32, lambda: pytest.fail("it was built again"))
    first[3] = -1
    assert second.tolist() == list(range(40))
    del first
    gc.collect()
    assert len(files()) == 1
    del second
    gc.collect()
    assert files() == []


def test_equal_lists_share_a_file_however_they_were_found(files):
    listed = arrays.ids_where(100, lambda rows: np.arange(100)[rows] < 20)
    again = arrays.filtered(listed, lambda ids: ids >= 0)
    assert (again.tolist(), len(files())) == (list(range(20)), 1)


def test_a_killed_jobs_file_is_neither_trusted_nor_kept_and_a_failed_one_leaves_nothing(files):
    array = counting()
    (path,) = files()
    del array
    gc.collect()
    path.write_bytes(bytes(160))
    (notes := path.with_name("notes.txt")).touch()
    assert counting().tolist() == list(range(40))
    with pytest.raises(ZeroDivisionError):
        arrays.shared("broken", 40, np.int32, lambda: [1 / 0])
    gc.collect()
    assert files() == [notes]


def test_a_variant_of_a_changed_array_has_its_own_values_only(files):
    base = counting()
    base[5] = -5
    negative = arrays.variant(base, lambda rows: np.minimum(base[rows], 7))
    assert negative.tolist() == np.minimum(base, 7).tolist()
    assert (base[39], len(files())) == (39, 1)


def test_only_the_first_to_ask_for_zeros_must_fill_them(files):
    (first, is_first), (second, is_also_first) = (arrays.shared_zeros("table", (3, 2), np.float32) for _ in range(2))
    first[1] = 4
    assert (is_first, is_also_first, second.sum()) == (True, False, 8)


def test_a_folder_that_others_can_write_is_not_used(files, capsys):
    kept = counting()
    files()[0].parent.chmod(0o777)
    assert (counting(start=100)[0], kept[0]) == (100, 0)
    assert "not this user's own folder" in capsys.readouterr().err


def test_a_full_disk_falls_back_to_memory_and_too_little_of_both_is_refused(files, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    assert (counting().tolist(), files()) == (list(range(40)), [])
    monkeypatch.setattr(room, "available_memory", lambda: 100)
    with pytest.raises(FastnoisyError, match=r"Set TMPDIR.*No space left"):
        counting()
    with pytest.raises(FastnoisyError, match=r"The table needs 2000000\.0 GB.*Set TMPDIR"):
        room.require_shared_room(10**15, 2, "The table")
