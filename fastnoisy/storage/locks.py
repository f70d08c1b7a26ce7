"""Keeping a second job out of a folder."""

import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.urls import Place, Url

LOCK = ".lock"
HEARTBEAT = 5.0
"""Seconds between the renewals of a lease. One that misses three has died with its job."""
_LEASE = re.compile(rb"\A[0-9a-f]{48}")
"""The holder and a nonce. What follows them is a user's own object of that name, which the last holder puts back."""


@contextmanager
def exclusive(folder: Place) -> Iterator[Callable[[], None]]:
    """Create `folder` and hold it. Yield a function that fails if the hold has been lost: call it before a write."""
    busy = FastnoisyError(f"Another job is writing to {folder}. Wait for it, or choose another folder.")
    with _lease(folder / LOCK, busy) if isinstance(folder, Url) else _file_lock(folder, busy) as check:
        yield check


@contextmanager
def exclusive_for_ranks(folder: Place, on_main: Callable[[Callable[[], None]], object]) -> Iterator[Callable[[], None]]:
    """Like `exclusive`, for a job of several ranks. Rank 0 holds the folder, and all ranks fail if it cannot."""

    def check() -> None:
        """The other ranks have no hold to lose."""

    def acquire() -> None:
        nonlocal check
        check = stack.enter_context(exclusive(folder))

    with ExitStack() as stack:
        on_main(acquire)
        yield check


@contextmanager
def _file_lock(folder: Path, busy: Exception) -> Iterator[Callable[[], None]]:
    """The system frees this lock when the process dies."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise busy from None
    with lock:
        yield lambda: None


@contextmanager
def _lease(place: Url, busy: Exception) -> Iterator[Callable[[], None]]:
    """An object store has no locks, so the holder keeps rewriting an object. No clocks are compared."""
    owner = secrets.token_hex(16).encode()
    released = threading.Event()

    def read() -> bytes:
        return place.read_bytes() if place.is_file() else b""

    def write() -> None:
        place.write_bytes(owner + secrets.token_hex(8).encode() + foreign)

    def check() -> None:
        if not read().startswith(owner):
            raise busy

    def renew() -> None:
        while not released.wait(HEARTBEAT):
            with suppress(FastnoisyError):  # the holder's next write finds out for itself
                check()
                write()

    found = read()
    foreign = _LEASE.sub(b"", found)
    if found:
        for _ in range(3):
            time.sleep(HEARTBEAT)
            if read() not in (found, b""):
                raise busy
    try:
        write()
    except FileNotFoundError:
        raise FastnoisyError(f"The bucket of {place.parent} does not exist. Create it first.") from None
    time.sleep(HEARTBEAT / 10)  # of two jobs that start together, the later write wins
    check()
    thread = threading.Thread(target=renew, name="lease", daemon=True)
    thread.start()
    try:
        yield check
    finally:
        released.set()
        thread.join()
        with suppress(FastnoisyError):
            check()
            if foreign:
                place.write_bytes(foreign)
            else:
                place.unlink()
