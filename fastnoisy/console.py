"""Messages and progress bars, on stderr and by default from rank 0 only."""

import os

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def plain_console(*, stderr: bool = False, quiet: bool = False) -> Console:
    """Return a console that prints class names and paths as they are, never as markup."""
    return Console(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False)


def _stderr() -> Console:
    return plain_console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")


def say(message: str, *, every_rank: bool = False) -> None:
    (plain_console(stderr=True) if every_rank else _stderr()).print(message, soft_wrap=True)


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
        disable=console.quiet or not console.is_terminal,
    )
