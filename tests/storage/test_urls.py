"""What `Url` promises, and universal-pathlib does not."""

import pytest

from fastnoisy import FastnoisyError
from fastnoisy.distributed.workers import in_processes
from fastnoisy.storage.files import entries
from fastnoisy.storage.urls import Url


@pytest.fixture
def folder(s3, tmp_path):
    yield Url(f"s3://bucket/urls/{tmp_path.name}")
    s3.intercept = None


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize("look", [Url.exists, Url.is_file, Url.is_dir, Url.read_bytes, Url.unlink, entries])
def test_a_failure_never_reads_as_an_absent_file(s3, folder, status, look):
    s3.intercept = lambda *_: status
    with pytest.raises(FastnoisyError, match="cannot be reached"):
        look(folder)


def test_a_passing_failure_is_retried(s3, folder):
    (folder / "a").write_bytes(b"a")
    statuses = [500, 503]
    s3.intercept = lambda *_: statuses.pop() if statuses else None
    assert (folder / "a").is_file()
    assert not statuses


def test_a_name_is_no_pattern_and_no_url(folder):
    names = ["[b].jpg", "*.jpg", "?.jpg", "a::b.jpg", "#.jpg", "%62.jpg", "b.jpg"]
    for name in names:
        (folder / name).write_bytes(name.encode())
    while names:
        assert entries(folder) == {name: len(name) for name in names}
        name = names.pop(0)
        assert (folder / name).read_bytes() == name.encode()
        (folder / name).unlink()


def test_a_read_is_one_request(s3, folder):
    (folder / "a").write_bytes(b"abc")
    s3.requests.clear()
    assert [(folder / "a").read_bytes(), (folder / "a").read_start(2), (folder / "a").read_start(9)] == [
        b"abc",
        b"ab",
        b"abc",
    ]
    assert s3.requests == ["GET"] * 3


def test_an_empty_object_is_not_a_missing_one(folder):
    (folder / "empty").write_bytes(b"")
    assert (folder / "empty").read_bytes() == (folder / "empty").read_start(9) == b""
    with pytest.raises(FileNotFoundError):
        (folder / "missing").read_bytes()


def test_a_used_url_works_in_a_forked_worker(folder):
    url = folder / "a"
    url.write_bytes(b"abc")
    assert list(in_processes(url.read_start, [1, 2], workers=2)) == [b"a", b"ab"]
