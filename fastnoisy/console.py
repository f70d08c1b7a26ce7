"""Messages and progress bars, on stderr and by default from rank 0 only."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOG_SECONDS = 30
"""Between a Meter's lines in a log file."""
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def plain_console(*, stderr: bool = False, quiet: bool = False) -> Console:
    """Return a console that prints class names and paths as they are, never as markup."""
    return Console(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False)


def _stderr() -> Console:
    return plain_console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")


def say(message: str, *, every_rank: bool = False) -> None:
    if listener := _listener.get():
        listener(message)
    else:
        (plain_console(stderr=True) if every_rank else _stderr()).print(message, soft_wrap=True)


@contextmanager
def diverted(listener: Callable[[str], None]) -> Iterator[None]:
    """Hand the block's messages to `listener`, and draw none of its progress bars."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def progress_bar() -> Progress:
    """Return a bar whose tasks have a `note` field. It is drawn on terminals only."""
    console = _stderr()
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=console.quiet or not console.is_terminal or _listener.get() is not None,
    )


class Meter:
    """The progress of long work: a bar on a terminal, and a line every half minute in a log file."""

    def __init__(self, description: str, total: int) -> None:
        self._description = description
        self._total = total
        self._done = 0
        self._bar = progress_bar()
        self._task = self._bar.add_task(description, total=total, note="")
        self._started = self._logged = time.monotonic()

    def __enter__(self) -> "Meter":
        self._bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.__exit__(None, None, None)

    def advance(self, count: int) -> None:
        self._done = min(self._done + count, self._total)
        self._bar.update(self._task, completed=self._done)
        now = time.monotonic()
        if self._bar.disable and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            minutes = (now - self._started) * (self._total / max(self._done, 1) - 1) / 60
            say(f"{self._description}: {self._done:,} of {self._total:,}, with about {minutes:.1f} minutes to go.")
