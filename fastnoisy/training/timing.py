"""Timing work on all ranks, and finding the pace of repeated work from its first few turns."""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fastnoisy.distributed.world import World

_WARM_UP_TURNS = {"cpu": 1, "cuda": 8}
"""A GPU compiles and captures graphs in its first turns, and takes six batches that were decoded meanwhile."""
_FEWEST_TIMED_TURNS = {"cpu": 1, "cuda": 16}
"""On a GPU, many more than the loader works ahead, so that a slow decoder shows."""
_TIMED_SECONDS = 2.0
"""Long enough to even out the scheduler's jitter."""
_SHORTEST = 1e-4
"""Seconds. A coarse clock may show no time at all."""


@dataclass(frozen=True)
class Duration:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    """Of one rank's process, over all its threads. Other jobs on the machine change it far less than `seconds`."""

    def __add__(self, other: "Duration") -> "Duration":
        return Duration(self.seconds + other.seconds, self.cpu_seconds + other.cpu_seconds)

    def __sub__(self, other: "Duration") -> "Duration":
        """Jitter can make a part seem longer than its whole. The difference is then 0."""
        return Duration(max(self.seconds - other.seconds, 0.0), max(self.cpu_seconds - other.cpu_seconds, 0.0))

    def __mul__(self, factor: float) -> "Duration":
        return Duration(self.seconds * factor, self.cpu_seconds * factor)


@dataclass(frozen=True)
class Pace:
    overhead: Duration
    """What the first turns take beyond their share, such as for compiling."""
    each: Duration
    """For a unit of work, once it is under way."""

    def of(self, units: float) -> Duration:
        return self.overhead + self.each * units


class Stopwatch:
    """It waits for the device, and gives all ranks the slowest one's time. So all must make the same calls."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._paused = Duration()

    def now(self) -> Duration:
        if self._world.device.type == "cuda":
            torch.cuda.synchronize(self._world.device)
        return Duration(time.perf_counter(), time.process_time()) - self._paused

    def since(self, start: Duration) -> Duration:
        own = self.now() - start
        on_each_rank = self._world.collect(lambda: [own.seconds, own.cpu_seconds])
        seconds, cpu_seconds = zip(*on_each_rank, strict=True)
        return Duration(max(seconds), max(cpu_seconds))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the block out of the timings that began before it."""
        start = self.now()
        yield
        self._paused += self.now() - start

    def pace(self, turns: Iterator[int], most_turns: float = math.inf) -> Pace:
        """Take the first few turns of some work. Each `next` takes one, and gives its units, such as steps or images.

        Quick turns are timed for about two seconds, or until `most_turns` are timed. The turns may also run out.
        """
        device = self._world.device.type
        warm_up, first_units = self._take(turns, _WARM_UP_TURNS[device])
        count = _FEWEST_TIMED_TURNS[device]
        timed, units = self._take(turns, count)
        if not units:
            return Pace(Duration(), warm_up * (1 / first_units))
        wanted = min(count * _TIMED_SECONDS / max(timed.seconds, _SHORTEST), most_turns)
        if round(wanted) > count:
            more, more_units = self._take(turns, round(wanted) - count)
            timed += more
            units += more_units
        each = timed * (1 / units)
        return Pace(warm_up - each * first_units, each)

    def _take(self, turns: Iterator[int], count: int) -> tuple[Duration, int]:
        start = self.now()
        units = sum(itertools.islice(turns, count))
        return self.since(start), units
