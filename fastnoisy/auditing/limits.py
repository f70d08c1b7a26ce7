"""The sizes past which an audit is refused before it has begun."""

import psutil

from fastnoisy.errors import FastnoisyError
from fastnoisy.posterior import MAX_CLASSES, most_fitted
from fastnoisy.posterior.evidence import CANDIDATES

_BYTES_FOR_EACH_SAMPLE = 100
"""The least that a ranking takes."""
_BYTES_FOR_EACH_CANDIDATE = 50
"""The least that a fit takes for each candidate class of each of its samples, whatever the features' width."""


def check_size(samples: int, classes: int) -> None:
    """Fail if there are too many classes, or if the work cannot fit in this machine's memory."""
    if classes > MAX_CLASSES:
        raise FastnoisyError(f"An audit takes up to {MAX_CLASSES:,} classes, not {classes:,}. Merge or leave out some.")
    candidates = min(samples, most_fitted(classes)) * min(classes, CANDIDATES)
    needed = samples * _BYTES_FOR_EACH_SAMPLE + candidates * _BYTES_FOR_EACH_CANDIDATE
    if needed > (memory := psutil.virtual_memory().total):
        raise FastnoisyError(
            f"An audit of {samples:,} samples in {classes:,} classes needs over {needed / 1e9:.0f} GB of memory, and "
            f"this machine has {memory / 1e9:.0f} GB. Use a larger machine, or audit a part of the data."
        )
