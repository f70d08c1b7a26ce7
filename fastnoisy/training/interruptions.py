"""Agreeing among the ranks on the step at which to take a checkpoint, or to stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastnoisy.distributed.world import World

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Interruptions:
    """A vote starts after one step and is read after the next, so that no rank waits for it."""

    def __init__(self, world: World, interval: float) -> None:
        self._world = world
        self._interval = interval
        self._signal = 0
        self._due = time.monotonic() + interval
        self._vote: Callable[[], list[int]] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            self._signal = number

        can_listen = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in _SIGNALS if can_listen}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def own_signal(self) -> int:
        """Return the signal that this rank has had, or 0."""
        return self._signal

    def poll(self) -> bool:
        """Return whether to take a checkpoint now, because a rank has had a signal or because one is due."""
        number, is_due = self._vote() if self._vote else (0, 0)
        self._vote = None
        if not (number or is_due):
            self._vote = self._world.vote([self._signal, time.monotonic() >= self._due])
        return bool(number or is_due)

    def after_checkpoint(self) -> int:
        """Start the next interval. Return the signal that any rank has had by now, or 0."""
        if self._vote:
            self._vote()
        self._due = time.monotonic() + self._interval
        self._vote = None
        return self._world.vote([self._signal])()[0]
