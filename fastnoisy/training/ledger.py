"""A dry run's account of where the real run's time would go."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fastnoisy.training.timing import Duration, Stopwatch

START_UP = "start-up"
TEACHER = "teacher's pass"
VALIDATION = "validation"
CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class Entry:
    time: Duration
    images: int
    """Those that pass through a backbone, over all ranks."""


class Ledger:
    def __init__(self, watch: Stopwatch) -> None:
        self.watch = watch
        self._entries: dict[str, Entry] = {}

    def add(self, stage: str, time: Duration, images: int = 0) -> None:
        before = self._entries.get(stage, Entry(Duration(), 0))
        self._entries[stage] = Entry(before.time + time, before.images + images)

    @contextmanager
    def measuring(self, stage: str) -> Iterator[None]:
        """Add the time of a block that does all of its work, as the real run would."""
        start = self.watch.now()
        yield
        self.add(stage, self.watch.since(start))

    def entries(self) -> dict[str, Entry]:
        """Return them in the order of the run, and at the end those that follow every epoch."""
        places = {START_UP: -2, TEACHER: -1, VALIDATION: 1, CHECKPOINTS: 2}
        return dict(sorted(self._entries.items(), key=lambda item: places.get(item[0], 0)))
