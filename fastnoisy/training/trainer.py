"""The training loop: stages of epochs, with checkpoints by the clock, on a signal and after each validation."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastnoisy.console import progress_bar, say
from fastnoisy.errors import FastnoisyError, PreemptedError
from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.loading.order import draws_before, steps_in_epoch, training_plans
from fastnoisy.methods.base import Stage
from fastnoisy.randomness import hash_ids
from fastnoisy.training import checkpoints
from fastnoisy.training.checkpoints import CheckpointWriter, Position, copied
from fastnoisy.training.engines.base import Engine
from fastnoisy.training.engines.side import ReplicatedModel
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.hardware import peak_memory
from fastnoisy.training.interruptions import Interruptions
from fastnoisy.training.metrics import LossMeter, MetricsLog
from fastnoisy.training.optimization import image_size_at, rate_factor
from fastnoisy.training.replayed_step import ReplayedStep
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.run_state import RunState


class Trainer:
    """Runs a method to its end, from the folder's checkpoint if there is one. It is also the method's Services."""

    def __init__(
        self, evaluator: Evaluator, engine: Engine, val: np.ndarray, folder: RunFolder, check_hold: Callable[[], None]
    ) -> None:
        self.evaluator, self.engine, self.val, self.folder = evaluator, engine, val, folder
        self.method, self.world, self.device = evaluator.method, evaluator.world, evaluator.world.device
        self.cluster = self.world
        self.settings, self.position = self.method.settings, Position()
        self._state, self._meter, self._check_hold = (
            RunState(self.method, engine, self.world),
            LossMeter(),
            check_hold,
        )
        self._passes = ReplayedStep(self.method, engine, self._meter, self._state.side_models)
        self._writer = CheckpointWriter(folder, self.settings.keep_checkpoints, self._before_writing)
        self._interruptions = Interruptions(self.world, 60 * self.settings.checkpoint_minutes)
        self._log: MetricsLog | None = None
        self._news: dict[str, Any] = {}
        """What the next line of the log has to add."""
        self._time_zero = 0.0

    def side_model(self, name: str, lr: float) -> ReplicatedModel:
        self._state.side_models[name] = ReplicatedModel(self.method.extras[name], lr, self.world)
        return self._state.side_models[name]

    def logits(self, ids: np.ndarray) -> torch.Tensor:
        return self.evaluator.logits(ids, self.position.image_size)

    def features(self, ids: np.ndarray) -> torch.Tensor:
        return self.evaluator.features(ids, self.position.image_size)

    def keep(self, name: str) -> None:
        self._state.kept[name] = copied(self._state.weights())

    def restore(self, name: str) -> None:
        self._state.load_weights(self._state.kept[name])

    def assign(self, weights: dict[str, torch.Tensor]) -> None:
        self._state.load_weights(copied(self._state.weights() | weights))

    def run(self) -> Position:
        stages, position = self.method.stages(), self._resume()
        schedule = [(stage, number) for stage in stages for number in range(stage.epochs)]
        if position.epoch == len(schedule):
            say(f"{self.folder.path} has already finished its {len(schedule)} epochs.")
            return position
        self._time_zero = time.perf_counter() - position.seconds
        self._log = MetricsLog(self.folder, position, self.settings) if self.world.is_main else None
        with closing(self._log) if self._log else nullcontext(), self._interruptions.listening():
            if position.step or position.epoch:
                say(f"Resuming in epoch {position.epoch + 1}, after step {position.step}.")
                self._news["resumed_from_step"] = position.step
            try:
                for stage, number in schedule[position.epoch :]:
                    self._run_epoch(stage, number, len(schedule), {stage.restore for stage, _ in schedule})
                    self._save(is_last=position.epoch == len(schedule))
            finally:
                self._writer.wait()
        return position

    def _run_epoch(self, stage: Stage, number: int, epochs: int, wanted_later: set[str | None]) -> None:
        position, started = self.position, time.perf_counter()
        if number == 0 and not position.step_in_epoch and stage.restore is not None:
            self.restore(stage.restore)
        if stage.progressive is None:
            position.image_size = image_size_at(self.settings, position.epoch, epochs)
        else:
            position.image_size = image_size_at(
                replace(self.settings, progressive=stage.progressive), number, stage.epochs
            )
        images_before = position.backbone_images
        line = self._train(stage, number, epochs)
        train_seconds = time.perf_counter() - started

        self.world.average(list(self._state.statistics().values()))
        self._seed("epoch")
        self.method.end_epoch(position.epoch, self)
        dataset = self.evaluator.dataset
        score = self.evaluator.score(self.val, dataset.labels, dataset.classes, position.image_size)
        position.epoch, position.step_in_epoch, position.val_accuracy = position.epoch + 1, 0, score["accuracy"]
        if position.val_accuracy >= position.best_val_accuracy:
            position.best_epoch, position.best_val_accuracy = position.epoch, position.val_accuracy
        for name, is_due in (("best", position.best_epoch == position.epoch), (stage.name, number == stage.epochs - 1)):
            if is_due and name in wanted_later:
                self.keep(name)

        line |= {"stage": stage.name, "val_accuracy": position.val_accuracy}
        if "other" in score:
            line[f"val_accuracy_on_{score['other']['labels']}_labels"] = score["other"]["accuracy"]
        if "with_given_label" in score:
            line["val_accuracy_with_given_label"] = score["with_given_label"]["accuracy"]
        seconds = time.perf_counter() - self._time_zero
        line |= {"train_seconds": train_seconds, "seconds": seconds, "peak_memory": peak_memory(self.device)}
        self._write(line, position.epoch)
        images = position.backbone_images - images_before
        rate = f", {images / train_seconds:,.0f} images/s" if images else ""
        other = (
            " ({accuracy:.1%} of {samples:,} by {labels} labels)".format(**score["other"]) if "other" in score else ""
        )
        say(f"Epoch {position.epoch}/{epochs}: val accuracy {position.val_accuracy:.1%}{other}{rate}")

    def _train(self, stage: Stage, number: int, epochs: int) -> dict[str, Any]:
        """Take the epoch's remaining steps. Return the last one's figures, which share a line with the validation's."""
        position, settings, loader = self.position, self.settings, self.evaluator.loader
        if not (streams := self.method.start_epoch(position.epoch, stage)):
            return {}
        steps, first = steps_in_epoch(streams), position.step_in_epoch
        dataset, backbones = self.evaluator.dataset, len(self.method.module.backbones())
        plans = training_plans(dataset, streams, settings, position.epoch, position.image_size, self.world, first)
        batches = loader.batches(plans)
        self.method.module.train()
        self._passes.start_epoch()
        logged_step, logged_images, logged_wait = first, position.backbone_images, loader.waited
        logged_time, line = time.perf_counter(), {}
        with progress_bar() as bar:
            task = bar.add_task(f"Epoch {position.epoch + 1}/{epochs}", total=steps, note="")
            for step in range(first + 1, steps + 1):
                done = (step - 0.5) / steps
                factor = stage.lr_scale * rate_factor((number + done) / stage.epochs, settings)
                self._step(batches, factor, (position.epoch + done) / epochs)
                drawn = sum(draws_before(stream, step) - draws_before(stream, step - 1) for stream in streams)
                position.step_in_epoch, position.backbone_images = step, position.backbone_images + backbones * drawn

                stop, is_due = self._interruptions.poll() if step < steps else (0, False)
                is_logged = position.step % settings.log_every == 0 or step == steps or stop or is_due or self._news
                losses = self._losses(streams[0], logged_step, step) if is_logged else {}
                elapsed = time.perf_counter() - logged_time
                rate = (position.backbone_images - logged_images) / elapsed
                wait = (loader.waited - logged_wait) / elapsed
                bar.update(task, completed=step, note=f"{rate:,.0f} images/s, data wait {wait:.0%}")
                if is_logged:
                    line = losses | {"lr": (settings.lr or 0) * factor, "images_per_second": rate, "data_wait": wait}
                    if step < steps:
                        self._write(line, position.epoch + 1)
                    logged_step, logged_images, logged_wait = step, position.backbone_images, loader.waited
                    logged_time += elapsed
                    self._writer.check()
                if stop or is_due:
                    self._save()
        return line

    def _seed(self, purpose: str) -> None:
        """Make the random state a function of the step, so that no checkpoint needs to hold a generator."""
        seed = int(hash_ids(np.array([self.world.rank]), self.settings.seed, self.position.step, purpose)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _step(self, batches: Iterator[Batch], factor: float, progress: float) -> None:
        """Take one optimizer step."""
        self._seed("step")
        self.engine.set_rate(factor)
        self.method.start_step(progress)
        self._passes.take(batches)
        self.position.step += 1

    def _losses(self, main: Stream, first_step: int, last_step: int) -> dict[str, float]:
        samples = draws_before(main, last_step) - draws_before(main, first_step)
        losses = self._meter.take(self.world, samples / main.batch_size)
        if not all(map(math.isfinite, losses.values())):
            raise self._diverged("the loss")
        return losses

    def _diverged(self, what: str) -> FastnoisyError:
        return FastnoisyError(
            f"Training diverged: {what} is not finite at step {self.position.step}. "
            "No saved file holds broken weights. Start a new run with a lower --lr."
        )

    def _write(self, values: dict[str, Any], epoch: int) -> None:
        position, news, self._news = self.position, self._news, {}
        if self._log is not None:
            counts = {"image_size": position.image_size, "backbone_images": position.backbone_images}
            position.metrics_bytes = self._log.write({"step": position.step, "epoch": epoch} | values | counts | news)

    def _save(self, *, is_last: bool = False) -> None:
        """Start to write a checkpoint. After a signal, finish it and stop."""
        started, position = time.perf_counter(), self.position
        state = self._state.gather(within_epoch=position.step_in_epoch > 0, with_moments=position.step > 0)
        live = [t for name, t in state.items() if t.is_floating_point() and t.numel() and not name.startswith("kept/")]
        if not torch.stack([peak.to(self.device) for peak in torch._foreach_norm(live, math.inf)]).isfinite().all():
            raise self._diverged("a weight")
        position.seconds = started - self._time_zero
        if self.world.is_main:
            self._writer.save(state, position)
        position.stall_seconds += time.perf_counter() - started
        if (number := self._interruptions.after_checkpoint()) and not is_last:
            self.world.on_main(self._writer.wait)
            name = signal.Signals(number).name
            raise PreemptedError(
                f"Stopped by {name}, and saved at step {position.step}. The same command resumes.", number
            )

    def _before_writing(self) -> None:
        self._check_hold()
        if self._log is not None:
            self._log.persist()

    def _resume(self) -> Position:
        if (name := self.world.on_main(lambda: checkpoints.newest_whole(self.folder))) is None:
            return self.position
        if not (path := self.folder.path / name).is_file():
            raise FastnoisyError(f"Rank {self.world.rank} cannot see {path}. Put RUN on shared storage, or at a URL.")
        state, self.position = checkpoints.read(path)
        checkpoints.check_fit(path, checkpoints.section("weights/", state), self._state.weights())
        self._state.load(state, self.position.step)
        self.world.on_main(lambda: checkpoints.publish_weights(self.folder, state, self.position))
        return self.position
