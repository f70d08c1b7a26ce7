"""Keeping a second job out of a folder: a file lock on a file system, and a lease in object storage."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.conditional import Snapshot, delete_if, enforces_conditions, read_snapshot, write_if
from fastnoisy.storage.urls import Place, Url

LOCK = ".lock"
"""The file that is locked on a file system. It is never written, so a user's file of that name is safe."""
LEASE = ".fastnoisy-lease"
HEARTBEAT = 5.0
"""Seconds between the renewals of a lease. It sets how long a restart waits for the lease of a killed job."""
_MISSED_HEARTBEATS = 3
"""A lease expires after this many, so one slow request does not cost a live job its lease."""
_POLLS_PER_HEARTBEAT = 5
"""A second job is thus refused within a second of the holder's next renewal."""
_MARK = b"fastnoisy lease "


@contextmanager
def exclusive(folder: Place) -> Iterator[Callable[[], None]]:
    """Create `folder` and lock it. Yield a function that raises if the lock has been lost: call it before a write."""
    lock = _leased(folder) if isinstance(folder, Url) else _file_locked(folder)
    with lock as check:
        yield check


@contextmanager
def exclusive_for_ranks(folder: Place, on_main: Callable[[Callable[[], None]], object]) -> Iterator[Callable[[], None]]:
    """Like `exclusive`, for a job of several ranks. Rank 0 locks the folder, and all ranks fail if it cannot."""

    def check() -> None:
        """The other ranks have no lock to lose."""

    def acquire() -> None:
        nonlocal check
        check = stack.enter_context(exclusive(folder))

    with ExitStack() as stack:
        on_main(acquire)
        yield check


def _busy(folder: Place) -> FastnoisyError:
    return FastnoisyError(f"Another job is writing to {folder}. Wait for it, or choose another folder.")


@contextmanager
def _file_locked(folder: Path) -> Iterator[Callable[[], None]]:
    """The operating system frees this lock when the process dies, so it cannot be lost or go stale."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise _busy(folder) from None
    with lock:
        yield lambda: None


@contextmanager
def _leased(folder: Url) -> Iterator[Callable[[], None]]:
    lease = _Lease(folder)
    lease.acquire()
    released = threading.Event()

    def keep_alive() -> None:
        while not released.wait(HEARTBEAT):
            with suppress(FastnoisyError):  # the job learns of a lost lease when it checks, before its next write
                lease.renew()

    thread = threading.Thread(target=keep_alive, name="lease", daemon=True)
    thread.start()
    try:
        yield lease.renew
    finally:
        released.set()
        thread.join()
        with suppress(FastnoisyError):  # a lease that cannot be deleted expires
            lease.release()


class _Lease:
    """An object that names the job which may write to a folder, and which that job keeps rewriting.

    Every write is a compare-and-swap, so of the jobs that find the lease free or expired, the store lets one win.
    """

    def __init__(self, folder: Url) -> None:
        self._folder = folder
        self._url = folder / LEASE
        self._holder = _MARK + secrets.token_hex(16).encode()

    def acquire(self) -> None:
        found = read_snapshot(self._url)
        if found is not None:
            found = self._wait_for_expiry(found)
        try:
            self._swap(found)
        except FileNotFoundError:
            raise FastnoisyError(f"The bucket of {self._folder} does not exist. Create it first.") from None
        if not enforces_conditions(self._url, self._new_content()):
            # Here the last write wins. Give a job that started at the same moment time to make its own, and look.
            time.sleep(HEARTBEAT / _POLLS_PER_HEARTBEAT)
            self._read_own()

    def renew(self) -> None:
        """Start a new term of the lease, or raise if another job has taken it."""
        self._swap(self._read_own())

    def release(self) -> None:
        delete_if(self._url, self._read_own().version)

    def _wait_for_expiry(self, found: Snapshot) -> Snapshot | None:
        """Watch another job's lease until it expires, or return None if it is released. Raise if it is renewed."""
        if not found.content.startswith(_MARK):
            raise FastnoisyError(f"{self._url} was not written by fastnoisy, which needs that name. Move it away.")
        expiry = time.monotonic() + _MISSED_HEARTBEATS * HEARTBEAT - found.age
        while time.monotonic() < expiry:
            time.sleep(HEARTBEAT / _POLLS_PER_HEARTBEAT)
            latest = read_snapshot(self._url)
            if latest is None:
                return None
            if latest.content != found.content:
                raise _busy(self._folder)
        return found

    def _swap(self, found: Snapshot | None) -> None:
        if not write_if(self._url, self._new_content(), None if found is None else found.version):
            self._read_own()  # the write that came first may be ours: a retried request, or the heartbeat thread

    def _read_own(self) -> Snapshot:
        found = read_snapshot(self._url)
        if found is None or not found.content.startswith(self._holder):
            raise _busy(self._folder)
        return found

    def _new_content(self) -> bytes:
        """The nonce gives each renewal a new ETag, and shows a waiting job that the holder is alive."""
        return self._holder + b" " + secrets.token_hex(8).encode()
