"""Sharing `predict`'s batches among the ranks, less those that an earlier attempt has finished."""

import time
from collections.abc import Iterator

import numpy as np

from fastnoisy.console import Meter, say
from fastnoisy.serving.arrivals import current_stamp
from fastnoisy.serving.classifying import Classifying
from fastnoisy.serving.progress import Progress
from fastnoisy.serving.results import BatchResult, from_bytes, to_bytes
from fastnoisy.storage.urls import concurrently

_SAVE_SECONDS = 30.0
"""The most work that a kill loses."""


def all_results(job: Classifying, progress: Progress | None = None) -> list[BatchResult]:
    """Return every batch's result, in order and on every rank."""
    world = job.trained.world
    results = _still_valid(job, progress) if progress else {}
    if results:
        say(f"Resuming: {sum(len(each.labels) for each in results.values()):,} of {len(job.items):,} images are done.")
    missing = [number for number in range(job.batch_count) if number not in results]
    own = job.results(_share(missing, job))
    with Meter("Predicting", sum(len(job.samples_of(number)) for number in missing)) as meter:
        while len(results) < job.batch_count:
            messages = world.share(to_bytes(_for_a_while(own, meter, world.size)))
            new = [result for message in messages for result in from_bytes(message)]
            results |= {result.number: result for result in new}
            if progress and len(results) < job.batch_count:
                progress.add(to_bytes(new))
    return [results[number] for number in range(job.batch_count)]


def _share(batches: list[int], job: Classifying) -> list[int]:
    """A rank takes consecutive batches, so it reads few shards."""
    world = job.trained.world
    return np.array_split(np.array(batches, int), world.size)[world.rank].tolist()


def _for_a_while(results: Iterator[BatchResult], meter: Meter, ranks: int) -> Iterator[BatchResult]:
    """All ranks start this clock together, so they come to the exchange within a batch of each other."""
    deadline = time.monotonic() + _SAVE_SECONDS
    for result in results:
        yield result
        meter.advance(len(result.labels) * ranks)
        if time.monotonic() >= deadline:
            return


def _still_valid(job: Classifying, progress: Progress) -> dict[int, BatchResult]:
    """Return the saved results whose inputs have not changed since."""
    saved = [result for part in progress.read() for result in from_bytes(part) if result.number < job.batch_count]
    numbers = sorted({result.number for result in saved})

    def own_stamps() -> list[str]:
        return concurrently(lambda number: current_stamp(job.items_of(number)), _share(numbers, job))

    stamps = [stamp for of_rank in job.trained.world.collect(own_stamps) for stamp in of_rank]
    current = dict(zip(numbers, stamps, strict=True))
    return {result.number: result for result in saved if result.stamp == current[result.number]}
