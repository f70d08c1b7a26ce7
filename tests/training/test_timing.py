import itertools

import pytest
import torch
from helpers import DEVICE
from hypothesis import given
from hypothesis import strategies as st

from fastnoisy.distributed.world import World
from fastnoisy.settings import Settings
from fastnoisy.training import timing
from fastnoisy.training.throughput import training_throughput
from fastnoisy.training.timing import Stopwatch


class Clock:
    """It moves only when it is told to. The process gets half of a core."""

    seconds = 1000.0

    def perf_counter(self):
        return self.seconds

    def process_time(self):
        return self.seconds / 2


@given(st.floats(0, 100), st.floats(0.01, 10), st.integers(1, 64), st.integers(2, 500))
def test_a_pace_gives_the_time_of_all_turns_from_the_first_few(overhead, each, units, count):
    clock = Clock()

    def turns():
        clock.seconds += overhead
        for _ in range(count):
            clock.seconds += each
            yield units

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "time", clock)
        whole = Stopwatch(World(torch.device("cpu"))).pace(turns()).of(count * units)
    assert whole.seconds == pytest.approx(overhead + count * each)
    assert whole.cpu_seconds == pytest.approx(whole.seconds / 2)
    assert clock.seconds - 1000 <= overhead + 2 * each + 2.001


def test_a_pause_is_left_out_but_can_be_timed_within(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "time", clock)
    watch = Stopwatch(World(torch.device("cpu")))
    start = watch.now()
    clock.seconds += 1
    with watch.paused():
        inner = watch.now()
        clock.seconds += 10
        with watch.paused():
            clock.seconds += 100
        assert watch.since(inner).seconds == 10
    assert watch.since(start).seconds == 1


def test_throughput_needs_no_data_and_counts_images(monkeypatch):
    ticks = itertools.count(1000, 4)
    clock = Clock()
    clock.perf_counter = lambda: next(ticks)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing, "_FEWEST_TIMED_TURNS", {DEVICE.type: 1})
    found = training_throughput(Settings(model="small_cnn", image_size=8, batch_size=6), World(DEVICE))
    assert (found.batch_size, found.image_size, found.engine) == (6, 8, "torch")
    assert found.images_per_second == pytest.approx(6 / 4)
