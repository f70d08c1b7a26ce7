"""Putting a list of images through a run's classifier, in batches that do not depend on the number of ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch

from fastnoisy.distributed.devices import keep_freed_memory
from fastnoisy.loading.choice import choose_for_pass
from fastnoisy.loading.loader import Loader, choose_decoder
from fastnoisy.models.weights import checksum
from fastnoisy.serving.arrivals import Arrivals
from fastnoisy.serving.inputs import Item, expect
from fastnoisy.serving.results import BatchResult
from fastnoisy.training.building import pixels_of
from fastnoisy.training.evaluation import classifier_pass
from fastnoisy.training.trained import Trained

_TOP = 5
_BATCH = {"cpu": 64, "cuda": 256}
"""Enough to keep the cores, or the GPU, busy."""


@dataclass(frozen=True)
class Classifying:
    trained: Trained
    items: list[Item]

    @property
    def top(self) -> int:
        return min(_TOP, len(self.trained.classes))

    @property
    def batch_size(self) -> int:
        return _BATCH[self.trained.world.device.type]

    @property
    def batch_count(self) -> int:
        return math.ceil(len(self.items) / self.batch_size)

    def samples_of(self, batch: int) -> range:
        return range(batch * self.batch_size, min((batch + 1) * self.batch_size, len(self.items)))

    def items_of(self, batch: int) -> list[Item]:
        return [self.items[sample] for sample in self.samples_of(batch)]

    @cached_property
    def key(self) -> str:
        """A digest of all that decides a batch's result, besides its items."""
        trained = self.trained
        method = trained.method
        weights = method.module.state_dict() | method.extras.state_dict(prefix="extras/")
        settings = (method.settings.eval_crop, trained.position.image_size, trained.classes, self.batch_size)
        return checksum(weights, ascii(settings))

    def results(self, batches: Sequence[int]) -> Iterator[BatchResult]:
        """Yield the results of the batches with these numbers, in their order."""
        if not batches:
            return
        keep_freed_memory()
        arrivals = Arrivals(self.items)
        predictions = self._predictions(arrivals, batches)
        # Reading ahead by one shows which batches have no readable image, and so no prediction.
        ahead = next(predictions, None)
        for number in batches:
            samples = self.samples_of(number)
            labels = np.zeros((len(samples), self.top), np.int32)
            probabilities = np.zeros((len(samples), self.top), np.float32)
            if ahead is not None and int(ahead[0][0]) in samples:
                rows = ahead[0] - samples.start
                labels[rows], probabilities[rows] = ahead[1:]
                ahead = next(predictions, None)
            errors = pa.array([arrivals.errors.get(sample) for sample in samples], pa.string())
            yield BatchResult(number, arrivals.release(samples), labels, probabilities, errors)

    def _predictions(
        self, arrivals: Arrivals, batches: Sequence[int]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each batch's readable samples, with their likeliest classes and those classes' probabilities."""
        method = self.trained.method
        device = self.trained.world.device
        pixels = pixels_of(method, self.trained.world)
        expect(item for number in batches for item in self.items_of(number))
        layout = ([self.samples_of(n) for n in batches], method.settings.eval_crop, self.trained.position.image_size)
        # The whole input's size decides, so that the number of ranks does not.
        decoder = choose_for_pass(arrivals, arrivals.plans(*layout), len(self.items), device)
        classify = classifier_pass(method.module, pixels.dtype)
        for batch in Loader(arrivals, pixels, choose_decoder(decoder, device)).batches(arrivals.plans(*layout)):
            samples = batch.ids.cpu().numpy()
            top = self._probabilities(samples, classify(batch.images)).topk(self.top)
            yield samples, top.indices.cpu().numpy(), top.values.float().cpu().numpy()

    @cached_property
    def _class_numbers(self) -> dict[str | None, int]:
        return {None: -1} | {name: number for number, name in enumerate(self.trained.classes)}

    @torch.no_grad()
    def _probabilities(self, samples: np.ndarray, logits: torch.Tensor) -> torch.Tensor:
        numbers = [self._class_numbers[self.items[sample].given] for sample in samples.tolist()]
        given = torch.tensor(numbers, device=logits.device)
        with_label = self.trained.method.predict_with_label(logits, given.clamp(min=0))
        return torch.where(given[:, None] >= 0, with_label, logits).softmax(1)
