"""The training loop in a dry run: it goes through every epoch, but takes only a few steps of each shape.

So it knows no method. What a method does between its steps runs in full, on the stand-ins of `DryServices`.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from fastnoisy.console import progress_bar
from fastnoisy.loading.batches import Stream
from fastnoisy.loading.order import steps_in_epoch
from fastnoisy.training.checkpoints import copied
from fastnoisy.training.dry_services import DryServices
from fastnoisy.training.engines.base import Engine
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.job import Job
from fastnoisy.training.ledger import CHECKPOINTS, VALIDATION, Ledger
from fastnoisy.training.timing import Duration
from fastnoisy.training.trainer import Epoch, Trainer

_STEPS_FOR_A_VOTE = 2
"""The ranks need so many to agree that a checkpoint is due."""


class Rehearsal(Trainer):
    services: DryServices

    def __init__(self, job: Job, evaluator: Evaluator, engine: Engine, val: np.ndarray, ledger: Ledger) -> None:
        super().__init__(evaluator, engine, val, job.folder, check_hold=lambda: None)
        self.services = DryServices(job, evaluator, self._state, ledger)
        self._ledger = ledger
        self._step_times: dict[tuple[int, ...], Duration] = {}
        """By the image size and the streams' batch sizes."""
        self._own_work = "posterior fit" if self.method.uses_teacher else "method's own work"
        """The name in the ledger of what the method does between epochs."""
        self.steps_left = 0
        self.checkpoints_left = 0
        self.checkpoint_bytes = 0

    def resume(self) -> None:
        self._schedule = self._epochs()
        self._saver.resume(read_only=True)

    def rehearse(self) -> None:
        """Enter the rest of the run in the ledger."""
        with progress_bar() as bar:
            for epoch in bar.track(self._schedule[self.position.epoch :], task_id=bar.add_task("Timing", note="")):
                self._run_epoch(epoch)
        if self.checkpoints_left:
            self._count_checkpoints()

    def _run_epoch(self, epoch: Epoch) -> None:
        position = self.position
        position.image_size = self._image_size(epoch)
        self.services.stage = epoch.stage.name
        with self._ledger.measuring(self._own_work):
            streams = self.method.start_epoch(position.epoch, epoch.stage)
        if streams:
            self._count_steps(epoch, streams)
        with self._ledger.measuring(self._own_work):
            self.method.end_epoch(position.epoch, self.services)
        self.services.count_pass(VALIDATION, len(self._val))
        position.end_epoch(position.best_val_accuracy)
        with self._ledger.measuring(VALIDATION):
            self._keep_for_later(epoch)
        self.checkpoints_left += 1

    def _count_steps(self, epoch: Epoch, streams: list[Stream]) -> None:
        position = self.position
        stage = f"{epoch.stage.name} at {position.image_size} px"
        steps = steps_in_epoch(streams)
        left = steps - position.step_in_epoch
        images = self._images_in(streams, position.step_in_epoch, steps)
        position.step_in_epoch = 0

        shape = (position.image_size, *(stream.batch_size for stream in streams))
        if shape not in self._step_times:
            pace = self._ledger.watch.pace(self._steps(streams), most_turns=steps)
            self._step_times[shape] = pace.each
            self._ledger.add(stage, pace.overhead)
        time = self._step_times[shape] * left
        self._ledger.add(stage, time, images)
        self.steps_left += left

        interval = max(60 * self.settings.checkpoint_minutes, _STEPS_FOR_A_VOTE * self._step_times[shape].seconds)
        self.checkpoints_left += int(time.seconds / interval)

    def _steps(self, streams: list[Stream]) -> Iterator[int]:
        """Take real steps, and begin the epoch again if it ends. Their rate is 0, so that they cannot diverge."""
        batches = itertools.chain.from_iterable(map(self._batches, itertools.repeat(streams)))
        self.method.module.train()
        self._passes.start_epoch()
        while True:
            self._step(batches, 0.0, self.position.epoch / len(self._schedule))
            yield 1

    def _count_checkpoints(self) -> None:
        """Training waits only while the state is copied to memory."""
        start = self._ledger.watch.now()
        state = self._state.gather()
        if self.world.is_main:
            copied(state)
        self._ledger.add(CHECKPOINTS, self._ledger.watch.since(start) * self.checkpoints_left)
        parts = [state, *self._state.lasting().values()]
        self.checkpoint_bytes = sum(tensor.nbytes for part in parts for tensor in part.values())
