"""The device's work in one optimizer step: each pass's forward, loss and backward, and the update."""

from collections.abc import Iterator
from functools import partial

import torch

from fastnoisy.loading.batches import Batch
from fastnoisy.methods.base import Method, Tensors
from fastnoisy.training.engines.base import Engine
from fastnoisy.training.metrics import LossMeter


class Step:
    """Nothing in it reads a value back from the device."""

    def __init__(self, method: Method, engine: Engine, meter: LossMeter) -> None:
        self.method = method
        self.engine = engine
        self.meter = meter

    def take(self, batches: Iterator[Batch]) -> None:
        for left in reversed(range(self.method.settings.accumulation)):
            batch = next(batches)
            self.engine.train_pass(batch, partial(self._loss, batch, left == 0), ends_step=left == 0)

    def _loss(self, batch: Batch, ends_step: bool, outputs: Tensors) -> torch.Tensor:
        terms = self.method.loss(self.method.between(outputs, batch), batch)
        self.meter.add(terms)
        self.engine.guard.watch(terms["loss"], ends_step=ends_step)
        return terms["loss"]
