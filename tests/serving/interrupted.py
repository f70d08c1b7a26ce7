"""Interrupting `predict`. As a script, it is each rank's part of test_resuming.py."""

import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import fastnoisy
from fastnoisy.serving import classifying, sharing
from fastnoisy.serving.progress import Progress

BATCH = 8


@contextmanager
def small_batches():
    """With them, progress is saved after each batch."""
    with patch.dict(classifying._BATCH, cpu=BATCH, cuda=BATCH), patch.object(sharing, "_SAVE_SECONDS", 0):
        yield


def interrupt(saves, *arguments, **options):
    """Start a prediction, and stop it after so many saves."""
    add = Progress.add
    remaining = iter(range(saves - 1))

    def add_and_stop(self, content):
        add(self, content)
        if next(remaining, None) is None:
            raise KeyboardInterrupt

    with patch.object(Progress, "add", add_and_stop), suppress(KeyboardInterrupt):
        fastnoisy.predict(*arguments, **options)


if __name__ == "__main__":
    run, data, photos, folder = map(Path, sys.argv[1:])
    with small_batches():
        rows = fastnoisy.predict(run, [photos, data], out=folder / "from-one.parquet")
        assert rows == fastnoisy.predict(run, [photos, data], out=folder / "whole.csv")
        interrupt(2, run, [photos, data], out=folder / "from-two.parquet")
        assert len(fastnoisy.predict(run, photos / "00.jpg")) == 1  # one rank has nothing to do
    fastnoisy.embed(data, folder / "features.parquet", from_run=run)
