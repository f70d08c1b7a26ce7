"""Run several `train` or `eval` calls in one torchrun job, which spares each of them the start-up."""

import json
import os
import signal
import sys
from contextlib import contextmanager, nullcontext, suppress
from unittest.mock import patch

import torch

import fastnoisy
from fastnoisy.models.small_images import SmallCnn
from fastnoisy.training.trainer import Trainer


@contextmanager
def stopped_after(epochs):
    """Interrupt training once this many epochs are saved."""
    save = Trainer._save

    def save_and_stop(self, **options):
        save(self, **options)
        if self.position.epoch == epochs:
            raise KeyboardInterrupt

    with patch.object(Trainer, "_save", save_and_stop), suppress(KeyboardInterrupt):
        yield


@contextmanager
def signalled_at(step, number=signal.SIGTERM):
    """Send a real signal to the last rank alone, during this step. A run that it stops returns nothing."""
    take_step = Trainer._step

    def step_and_signal(self, *arguments):
        take_step(self, *arguments)
        if self.position.step == step and self.world.rank == self.world.size - 1:
            os.kill(os.getpid(), number)

    with patch.object(Trainer, "_step", step_and_signal), suppress(fastnoisy.PreemptedError):
        yield


def frozen_batch_norm():
    """With it, a gradient does not depend on how the batch is split."""
    return patch.object(SmallCnn, "train", lambda self, mode=True: torch.nn.Module.train(self, False))


def run(job):
    job = dict(job)
    if job.get("command") == "costs":
        from benchmarks.overheads import engine_costs

        return engine_costs("small_cnn")
    frozen = frozen_batch_norm() if job.pop("frozen", False) else nullcontext()
    with frozen, stopped_after(job.pop("stop", None)), signalled_at(job.pop("signal", None)):
        return getattr(fastnoisy, job.pop("command", "train"))(**job)


if __name__ == "__main__":
    results = [run(job) for job in json.loads(sys.argv[1])]
    if os.environ["RANK"] == "0":
        print(json.dumps(results))
