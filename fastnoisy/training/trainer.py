"""The training loop: stages of epochs, each followed by validation and a checkpoint."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from fastnoisy.batches import Batch, Stream
from fastnoisy.console import progress_bar, say
from fastnoisy.errors import FastnoisyError
from fastnoisy.hashing import hash_ids
from fastnoisy.loading.order import draws_before, steps_in_epoch, training_plans
from fastnoisy.methods.base import Stage, Tensors
from fastnoisy.training import checkpoints
from fastnoisy.training.checkpoints import CheckpointWriter, Position, State, copied, prefixed, section
from fastnoisy.training.engines.base import Engine
from fastnoisy.training.engines.side import ReplicatedModel
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.hardware import peak_memory
from fastnoisy.training.metrics import LossMeter, MetricsLog
from fastnoisy.training.optimization import image_size_at, rate_factor
from fastnoisy.training.run_folder import RunFolder

EXTRAS = "extras."


class Trainer:
    """Runs a method to its end, from the folder's checkpoint if there is one. It is also the method's Services."""

    def __init__(self, evaluator: Evaluator, engine: Engine, val: np.ndarray, folder: RunFolder) -> None:
        self.evaluator, self.engine, self.val, self.folder = evaluator, engine, val, folder
        self.method, self.cluster, self.device = evaluator.method, evaluator.cluster, evaluator.cluster.device
        self.settings, self.position = self.method.settings, Position()
        self._side_models: dict[str, ReplicatedModel] = {}
        self._kept: dict[str, State] = {}
        self._meter, self._writer = LossMeter(), CheckpointWriter(folder)
        self._log: MetricsLog | None = None
        self._time_zero = 0.0

    def side_model(self, name: str, lr: float) -> ReplicatedModel:
        self._side_models[name] = ReplicatedModel(self.method.extras[name], lr, self.cluster)
        return self._side_models[name]

    def logits(self, ids: np.ndarray) -> torch.Tensor:
        return self.evaluator.logits(ids, self.position.image_size)

    def run(self) -> Position:
        stages, position = self.method.stages(), self._resume()
        schedule = [(stage, number) for stage in stages for number in range(stage.epochs)]
        if position.epoch == len(schedule):
            say(f"{self.folder.path} has already finished its {len(schedule)} epochs.")
            return position
        self._time_zero = time.perf_counter() - position.seconds
        self._log = MetricsLog(self.folder, position) if self.cluster.is_main else None
        with closing(self._log) if self._log else nullcontext():
            if position.step:
                say(f"Resuming after epoch {position.epoch}, at step {position.step}.")
                self._write({"resumed_from_step": position.step}, position.epoch)
            try:
                for stage, number in schedule[position.epoch :]:
                    self._run_epoch(stage, number, len(schedule), {stage.restore for stage in stages})
            finally:
                self._writer.wait()
        return position

    def _run_epoch(self, stage: Stage, number: int, epochs: int, wanted_later: set[str | None]) -> None:
        position, started = self.position, time.perf_counter()
        if number == 0 and stage.restore is not None:
            self._load_weights(self._kept[stage.restore])
        position.image_size = image_size_at(self.settings, position.epoch, epochs)
        # Seeded afresh, so that a resumed run draws the same dropout masks with no generator state in its checkpoint.
        torch.manual_seed(int(hash_ids(np.array([self.cluster.rank]), self.settings.seed, position.epoch, "torch")[0]))
        images_before = position.backbone_images
        self._train(stage, number, epochs)
        train_seconds = time.perf_counter() - started

        self.cluster.average([buffer for buffer in self.method.module.buffers() if buffer.is_floating_point()])
        weights = self._weights()
        if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
            raise self._diverged("a weight")
        self.method.end_epoch(self)
        dataset = self.evaluator.dataset
        score = self.evaluator.score(self.val, dataset.labels, dataset.classes, position.image_size)
        position.epoch, position.val_accuracy = position.epoch + 1, score["accuracy"]
        if position.val_accuracy >= position.best_val_accuracy:
            position.best_epoch, position.best_val_accuracy = position.epoch, position.val_accuracy
        for name, is_due in (("best", position.best_epoch == position.epoch), (stage.name, number == stage.epochs - 1)):
            if is_due and name in wanted_later:
                self._kept[name] = copied(weights)

        position.seconds = time.perf_counter() - self._time_zero
        line = {"stage": stage.name, "val_accuracy": position.val_accuracy}
        if "with_given_label" in score:
            line["val_accuracy_with_given_label"] = score["with_given_label"]["accuracy"]
        line |= {"train_seconds": train_seconds, "seconds": position.seconds, "peak_memory": peak_memory(self.device)}
        self._write(line | self._image_counts(), position.epoch)
        self._save(weights)
        rate = (position.backbone_images - images_before) / train_seconds
        say(f"Epoch {position.epoch}/{epochs}: val accuracy {position.val_accuracy:.1%}, {rate:,.0f} images/s")

    def _train(self, stage: Stage, number: int, epochs: int) -> None:
        position, settings, loader = self.position, self.settings, self.evaluator.loader
        streams = self.method.start_epoch(position.epoch, stage)
        steps = steps_in_epoch(streams)
        plans = training_plans(
            self.evaluator.dataset, streams, settings, position.epoch, position.image_size, self.cluster
        )
        batches, images_before = loader.batches(plans), position.backbone_images
        self.method.module.train()
        logged_step, logged_images, logged_wait, logged_time = 0, images_before, loader.waited, time.perf_counter()
        with progress_bar() as bar:
            task = bar.add_task(f"Epoch {position.epoch + 1}/{epochs}", total=steps, note="")
            for step in range(1, steps + 1):
                done = (step - 0.5) / steps
                factor = stage.lr_scale * rate_factor((number + done) / stage.epochs, settings.warmup)
                self._step(batches, factor, (position.epoch + done) / epochs)
                position.backbone_images = images_before + sum(draws_before(stream, step) for stream in streams)

                is_logged = position.step % settings.log_every == 0 or step == steps
                losses = self._losses(streams[0], logged_step, step) if is_logged else {}
                elapsed = time.perf_counter() - logged_time
                rate, wait = (
                    (position.backbone_images - logged_images) / elapsed,
                    (loader.waited - logged_wait) / elapsed,
                )
                bar.update(task, completed=step, note=f"{rate:,.0f} images/s, data wait {wait:.0%}")
                if is_logged:
                    speed = {"lr": (settings.lr or 0) * factor, "images_per_second": rate, "data_wait": wait}
                    self._write(losses | speed | self._image_counts(), position.epoch + 1)
                    logged_step, logged_images, logged_wait = step, position.backbone_images, loader.waited
                    logged_time += elapsed

    def _step(self, batches: Iterator[Batch], factor: float, progress: float) -> None:
        """Take one optimizer step. Nothing in it reads a value back from the device."""
        self.engine.set_rate(factor)
        self.method.start_step(progress)
        for left in reversed(range(self.settings.accumulation)):
            batch = next(batches)
            self.engine.train_pass(batch, partial(self._loss, batch), ends_step=left == 0)
        self.position.step += 1

    def _loss(self, batch: Batch, outputs: Tensors) -> torch.Tensor:
        terms = self.method.loss(self.method.between(outputs, batch), batch)
        self._meter.add(terms)
        return terms["loss"]

    def _losses(self, main: Stream, first_step: int, last_step: int) -> dict[str, float]:
        samples = draws_before(main, last_step) - draws_before(main, first_step)
        losses = self._meter.take(self.cluster, samples / main.batch_size)
        if not all(map(math.isfinite, losses.values())):
            raise self._diverged("the loss")
        return losses

    def _diverged(self, what: str) -> FastnoisyError:
        return FastnoisyError(
            f"Training diverged: {what} is not finite at step {self.position.step}. "
            "No saved file holds the broken weights. Start a new run with a lower --lr."
        )

    def _image_counts(self) -> dict[str, int]:
        return {"image_size": self.position.image_size, "backbone_images": self.position.backbone_images}

    def _write(self, values: dict[str, Any], epoch: int) -> None:
        if self._log is not None:
            self.position.metrics_bytes = self._log.write({"step": self.position.step, "epoch": epoch, **values})

    def _weights(self) -> State:
        """Return the live tensors, not copies."""
        return {**self.engine.weights(), **self.method.extras.state_dict(prefix=EXTRAS)}

    def _load_weights(self, weights: State) -> None:
        self.engine.load_weights({name: tensor for name, tensor in weights.items() if not name.startswith(EXTRAS)})
        self.method.extras.load_state_dict(section(EXTRAS, weights))

    def _save(self, weights: State) -> None:
        state = prefixed("weights/", weights) | prefixed("moments/", self.engine.moments())
        for name, side_model in self._side_models.items():
            state |= prefixed(f"side/{name}/", side_model.state())
        for name, kept in self._kept.items():
            state |= prefixed(f"kept/{name}/", kept)
        if self.cluster.is_main:
            self._writer.save(state, self.position)

    def _resume(self) -> Position:
        if not self.cluster.on_main(self.folder.checkpoint.exists):
            return self.position
        if not self.folder.checkpoint.exists():
            raise FastnoisyError(
                f"Rank {self.cluster.rank} cannot see {self.folder.checkpoint}. Put RUN on shared storage."
            )
        state, self.position = checkpoints.read(self.folder.checkpoint)
        self._load_weights(section("weights/", state))
        self.engine.load_moments(section("moments/", state), self.position.step)
        for name, side_model in self._side_models.items():
            side_model.load_state(section(f"side/{name}/", state))
        for name in {key.split("/")[0] for key in section("kept/", state)}:
            self._kept[name] = copied(section(f"kept/{name}/", state))
        if self.cluster.is_main:
            checkpoints.publish_weights(self.folder, state, self.position)
        return self.position
