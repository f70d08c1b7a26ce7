import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends

from fastnoisy import FastnoisyError
from fastnoisy.storage import locks
from fastnoisy.storage.conditional import delete_if, enforces_conditions, read_snapshot, write_if
from fastnoisy.storage.files import entries
from fastnoisy.storage.locks import LEASE, exclusive
from fastnoisy.storage.urls import Url

KILLED = b"fastnoisy lease of a killed job"


@pytest.fixture
def folder(s3, tmp_path):
    yield Url(f"s3://bucket/leases/{tmp_path.name}")
    s3.intercept = None


@pytest.fixture
def clock(monkeypatch):
    """Time passes only while a job sleeps, and no heartbeat comes."""
    state = SimpleNamespace(slept=0.0, while_asleep=lambda: None)

    def sleep(seconds):
        state.slept += seconds
        state.while_asleep()

    monkeypatch.setattr(locks, "HEARTBEAT", 1000.0)
    monkeypatch.setattr(locks, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: state.slept))
    return state


def leave_lease(folder, age):
    (folder / LEASE).write_bytes(KILLED)
    key = str(folder / LEASE).removeprefix("s3://bucket/")
    s3_backends[DEFAULT_ACCOUNT_ID]["aws"].get_object("bucket", key).last_modified -= timedelta(seconds=age)


def test_a_start_does_not_sleep_and_leaves_nothing(folder, clock):
    with exclusive(folder) as check:
        check()
        assert (folder / LEASE).is_file()
        assert not entries(folder)
    assert not folder.exists()
    assert clock.slept == 0


@pytest.mark.parametrize(("age", "wait"), [(0, 3000), (2100, 1000), (3100, 0)])
def test_a_restart_waits_only_for_the_rest_of_a_killed_jobs_term(folder, clock, age, wait):
    leave_lease(folder, age)
    with exclusive(folder) as check:
        check()
    assert clock.slept == wait


def test_a_second_job_is_refused_when_the_first_renews(folder, clock):
    with exclusive(folder) as check:
        clock.while_asleep = check
        with pytest.raises(FastnoisyError, match="Another job"), exclusive(folder):
            pass
        check()


def test_the_heartbeat_renews_the_lease(folder):
    with exclusive(folder):
        first = (folder / LEASE).read_bytes()
        while (folder / LEASE).read_bytes() == first:
            time.sleep(0.1)
        assert (folder / LEASE).read_bytes().split()[:-1] == first.split()[:-1]


def test_a_second_job_starts_when_the_first_ends(folder, clock):
    leave_lease(folder, age=0)
    clock.while_asleep = (folder / LEASE).unlink
    with exclusive(folder) as check:
        check()
    assert clock.slept < locks.HEARTBEAT


@pytest.mark.parametrize("after_a_kill", [False, True])
def test_one_of_many_jobs_wins(folder, clock, monkeypatch, after_a_kill):
    jobs = 6
    if after_a_kill:
        leave_lease(folder, age=9999)
    together = threading.Barrier(jobs, timeout=60)
    have_written = set()

    def write_once_all_have_read(*arguments):
        if threading.get_ident() not in have_written:
            have_written.add(threading.get_ident())
            together.wait()
        return write_if(*arguments)

    def job(_):
        try:
            with exclusive(folder):
                together.wait()
                return "won"
        except FastnoisyError:
            together.wait()
            return "refused"

    monkeypatch.setattr(locks, "write_if", write_once_all_have_read)
    with ThreadPoolExecutor(jobs) as pool:
        assert list(pool.map(job, range(jobs))).count("won") == 1
    assert clock.slept == 0


def test_a_job_that_lost_its_lease_fails_and_leaves_the_new_one(folder, clock):
    with exclusive(folder) as check:
        (folder / LEASE).write_bytes(KILLED)
        with pytest.raises(FastnoisyError, match="Another job"):
            check()
    assert (folder / LEASE).read_bytes() == KILLED


def test_an_old_version_can_neither_be_replaced_nor_deleted(folder):
    url = folder / "object"
    assert write_if(url, b"first", None)
    old = read_snapshot(url).version
    assert write_if(url, b"second", old)
    assert not write_if(url, b"third", old)
    delete_if(url, old)
    assert url.read_bytes() == b"second"
    delete_if(url, read_snapshot(url).version)
    assert not write_if(url, b"third", old)
    assert read_snapshot(url) is None


def test_a_write_whose_answer_is_lost_still_wins(s3, folder, clock):
    def lose_the_first_answer(request, forward):
        if request["REQUEST_METHOD"] == "PUT":
            s3.intercept = None
            forward(request)
            return 500

    s3.intercept = lose_the_first_answer
    with exclusive(folder) as check:
        check()
    assert s3.intercept is None


@pytest.mark.parametrize("answer", [None, 501], ids=["ignores", "rejects"])
def test_a_store_without_conditions_looks_again_after_a_pause(s3, folder, clock, answer):
    def drop_conditions(request, _):
        if request.pop("HTTP_IF_MATCH", None) or request.pop("HTTP_IF_NONE_MATCH", None):
            return answer

    s3.intercept = drop_conditions
    with exclusive(folder) as check:
        check()
    assert not folder.exists()
    clock.while_asleep = lambda: (folder / LEASE).write_bytes(KILLED)
    with pytest.raises(FastnoisyError, match="Another job"), exclusive(folder):
        pass


def test_a_users_objects_are_never_written(s3, folder, clock):
    (folder / ".lock").write_bytes(b"mine")
    touched = []
    s3.intercept = lambda request, _: touched.append(request["PATH_INFO"])
    with exclusive(folder):
        pass
    assert {path.rpartition("/")[2] for path in touched} == {LEASE}
    (folder / LEASE).write_bytes(b"mine")
    with pytest.raises(FastnoisyError, match="was not written by fastnoisy"), exclusive(folder):
        pass
    assert (folder / LEASE).read_bytes() == b"mine"


class GenerationMismatchError(OSError):
    pass


class StoreWithGenerations(MemoryFileSystem):
    """What gcsfs does with `if_generation_match`."""

    cachable = False
    generation = 1_000_000

    def info(self, path, **options):
        return super().info(path, **options) | {"generation": str(self.generation)}

    def pipe_file(self, path, value, if_generation_match):
        if if_generation_match != (self.generation if self.exists(path) else 0):
            raise GenerationMismatchError if if_generation_match else FileExistsError
        self.generation += 1
        super().pipe_file(path, value)


def test_gcs_swaps_by_generation(monkeypatch, clock):
    store = StoreWithGenerations()
    monkeypatch.setattr(fsspec, "url_to_fs", lambda *_, **__: (store, "/bucket"))
    folder = Url("gs://bucket/leased")
    with exclusive(folder) as check:
        check()
        assert enforces_conditions(folder / LEASE, b"")
    assert not (folder / LEASE).exists()
    assert clock.slept == 0
