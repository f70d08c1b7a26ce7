"""The training loop: stages of epochs, with checkpoints by the clock, on a signal and after each validation."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fastnoisy.console import progress_bar, say
from fastnoisy.errors import PreemptedError
from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.loading.order import draws_before, steps_in_epoch, training_plans
from fastnoisy.methods.base import Stage
from fastnoisy.randomness import hash_ids
from fastnoisy.training.checkpoints import Position
from fastnoisy.training.engines.base import Engine
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.interruptions import Interruptions
from fastnoisy.training.metrics import LossMeter
from fastnoisy.training.optimization import image_size_at, rate_factor
from fastnoisy.training.replayed_step import ReplayedStep
from fastnoisy.training.reporting import Interval, Reporter
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.run_state import RunState
from fastnoisy.training.saving import Saver, diverged
from fastnoisy.training.services import LoopServices


@dataclass(frozen=True)
class Epoch:
    stage: Stage
    in_stage: int
    """Its number there, from 0."""


class Trainer:
    """Runs a method to its end, from the folder's checkpoint if there is one."""

    def __init__(
        self, evaluator: Evaluator, engine: Engine, val: np.ndarray, folder: RunFolder, check_hold: Callable[[], None]
    ) -> None:
        self.method = evaluator.method
        self.settings = evaluator.method.settings
        self.world = evaluator.world
        self._evaluator = evaluator
        self._engine = engine
        self._val = val
        self._folder = folder
        self._check_hold = check_hold
        self._schedule: list[Epoch] = []
        self._step_share = 0.0
        self._backbones = len(self.method.module.backbones())
        self._state = RunState(self.method, engine, self.world)
        self._meter = LossMeter()
        self._passes = ReplayedStep(self.method, engine, self._meter, self._state.side_models)
        self._reporter = Reporter(folder, self.settings, self.world)
        self._saver = Saver(folder, self._state, self.world, self.settings.keep_checkpoints, self._before_writing)
        self._interruptions = Interruptions(self.world, 60 * self.settings.checkpoint_minutes)
        self.services = LoopServices(evaluator, self._state, self._interruptions.own_signal)

    @property
    def position(self) -> Position:
        return self._state.position

    def run(self) -> Position:
        self._schedule = self._epochs()
        self._saver.resume()
        if self.position.epoch == len(self._schedule):
            say(f"{self._folder.path} has already finished its {len(self._schedule)} epochs.")
            return self.position
        with self._reporter.logging(self.position), self._interruptions.listening():
            try:
                for epoch in self._schedule[self.position.epoch :]:
                    self._run_epoch(epoch)
                    self._save()
            finally:
                self._saver.writer.wait()
        return self.position

    def _epochs(self) -> list[Epoch]:
        return [Epoch(stage, number) for stage in self.method.stages() for number in range(stage.epochs)]

    def _run_epoch(self, epoch: Epoch) -> None:
        position = self.position
        started = time.perf_counter()
        images_before = position.backbone_images
        if epoch.in_stage == 0 and not position.step_in_epoch and epoch.stage.restore is not None:
            self._state.restore(epoch.stage.restore)
        position.image_size = self._image_size(epoch)
        streams = self.method.start_epoch(position.epoch, epoch.stage)
        line = self._train(epoch, streams) if streams else {}
        line |= {"stage": epoch.stage.name, "train_seconds": time.perf_counter() - started}

        self.world.average(list(self._state.statistics().values()))
        self._seed("epoch")
        self.method.end_epoch(position.epoch, self.services)
        with self._state.averaged():
            score = self._validate(epoch)
        self._reporter.end_epoch(position, len(self._schedule), line, score, position.backbone_images - images_before)

    def _image_size(self, epoch: Epoch) -> int:
        stage = epoch.stage
        if stage.progressive is None:
            return image_size_at(self.settings, self.position.epoch, len(self._schedule))
        return image_size_at(replace(self.settings, progressive=stage.progressive), epoch.in_stage, stage.epochs)

    def _validate(self, epoch: Epoch) -> dict[str, Any]:
        """End the epoch with its score."""
        position = self.position
        dataset = self._evaluator.dataset
        score = self._evaluator.score(
            self._val, dataset.labels, dataset.classes, position.image_size, fit_temperature=self.method.is_calibrated
        )
        position.end_epoch(score["accuracy"])
        position.temperature = score.get("temperature", 1.0)
        self._keep_for_later(epoch)
        return score

    def _keep_for_later(self, epoch: Epoch) -> None:
        """Keep the weights that ended this epoch, if a later stage starts from them."""
        wanted_later = {each.stage.restore for each in self._schedule}
        if "best" in wanted_later and self.position.best_epoch == self.position.epoch:
            self._state.keep("best")
        if epoch.stage.name in wanted_later and epoch.in_stage == epoch.stage.epochs - 1:
            self._state.keep(epoch.stage.name)

    def _train(self, epoch: Epoch, streams: list[Stream]) -> dict[str, Any]:
        """Take the epoch's remaining steps. Return the last one's figures, which share a line with the validation's."""
        position = self.position
        steps = steps_in_epoch(streams)
        self._step_share = 1 / (steps * len(self._schedule))
        batches = self._batches(streams)
        self.method.module.train()
        self._passes.start_epoch()
        interval = Interval(position, self._evaluator.loader)
        with progress_bar() as bar:
            task = bar.add_task(f"Epoch {position.epoch + 1}/{len(self._schedule)}", total=steps, note="")
            while True:
                step = position.step_in_epoch + 1
                done = (step - 0.5) / steps
                factor = epoch.stage.lr_scale * rate_factor((epoch.in_stage + done) / epoch.stage.epochs, self.settings)
                self._step(batches, factor, (position.epoch + done) / len(self._schedule))
                position.step_in_epoch = step
                position.backbone_images += self._images_in(streams, step - 1, step)
                if step == steps:
                    return self._figures(streams[0], interval, factor)

                must_save = self._interruptions.poll()
                note = "{images_per_second:,.0f} images/s, data wait {data_wait:.0%}".format(**interval.throughput())
                bar.update(task, completed=step, note=note)
                if must_save or self._reporter.news or position.step % self.settings.log_every == 0:
                    self._reporter.write(position, position.epoch + 1, self._figures(streams[0], interval, factor))
                    interval = Interval(position, self._evaluator.loader)
                    self._saver.writer.check()
                if must_save:
                    self._save()

    def _images_in(self, streams: list[Stream], first_step: int, last_step: int) -> int:
        """Return how many images pass through a backbone, over all ranks, between these steps of an epoch."""
        return self._backbones * sum(_drawn(stream, first_step, last_step) for stream in streams)

    def _batches(self, streams: list[Stream]) -> Iterator[Batch]:
        at = self.position
        dataset = self._evaluator.dataset
        plans = training_plans(dataset, streams, self.settings, at.epoch, at.image_size, self.world, at.step_in_epoch)
        return map(self.method.before, self._evaluator.loader.batches(plans))

    def _step(self, batches: Iterator[Batch], factor: float, progress: float) -> None:
        """Take one optimizer step, at `factor` times the peak learning rate."""
        self._seed("step")
        self._engine.set_rate(factor)
        self.method.start_step(progress)
        self._passes.take(batches)
        self._state.end_step(self._step_share)
        self.method.end_step()

    def _seed(self, purpose: str) -> None:
        """Make the random state a function of the step, so that no checkpoint needs to hold a generator."""
        seed = int(hash_ids(np.array([self.world.rank]), self.settings.seed, self.position.step, purpose)[0])
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _figures(self, main: Stream, interval: Interval, factor: float) -> dict[str, float]:
        """Return the interval's mean losses and its throughput. This waits for the device."""
        samples = _drawn(main, interval.first_step, self.position.step_in_epoch)
        losses = self._meter.take(self.world, samples / main.batch_size)
        if not all(map(math.isfinite, losses.values())):
            raise diverged("the loss", self.position.step)
        return losses | {"lr": (self.settings.lr or 0) * factor} | interval.throughput()

    def _save(self) -> None:
        """Start to write a checkpoint. After a signal, finish it and stop."""
        self.position.seconds = self._reporter.seconds()
        self._saver.save()
        signal = self._interruptions.after_checkpoint()
        if signal and self.position.epoch < len(self._schedule):
            self.world.on_main(self._saver.writer.wait)
            raise PreemptedError.by(signal, f"and saved at step {self.position.step}")

    def _before_writing(self) -> None:
        self._check_hold()
        self._reporter.persist()


def _drawn(stream: Stream, first_step: int, last_step: int) -> int:
    return draws_before(stream, last_step) - draws_before(stream, first_step)
