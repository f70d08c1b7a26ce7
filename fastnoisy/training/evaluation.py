"""Running a classifier over samples, each once on any number of ranks, and scoring it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastnoisy.distributed.world import World
from fastnoisy.loading.loader import Loader
from fastnoisy.loading.order import evaluation_plans
from fastnoisy.methods.base import Method
from fastnoisy.models.classifier import Classifier
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

_Z_95 = 1.959964
_ENOUGH_VERIFIED = 1000
"""So many samples put an accuracy within about 3 points, whatever share of the split they are."""

Network = Callable[[torch.Tensor], torch.Tensor]


def classifier_pass(module: Classifier, dtype: torch.dtype) -> Network:
    """Return `module.classify` on the backbone's fast pass, unless a subclass classifies in a way of its own."""
    if type(module).classify is not Classifier.classify:
        return torch.no_grad()(module.classify)
    features = module.backbone.inference(dtype)
    return torch.no_grad()(lambda images: module.head(features(images)))


@dataclass(frozen=True)
class Evaluator:
    method: Method
    dataset: Dataset
    loader: Loader
    world: World

    def _outputs(
        self, network: Network, ids: np.ndarray, size: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Yield this rank's outputs, with each row's place in the sorted `ids` and its weight of 0 or 1."""
        self.method.module.eval()
        known = torch.from_numpy(ids).to(self.world.device)
        for batch in self.loader.batches(evaluation_plans(self.dataset, ids, self.method.settings, size, self.world)):
            yield network(batch.images), torch.searchsorted(known, batch.ids), batch.weights

    @torch.no_grad()
    def _collect(self, network: Network, width: int, ids: np.ndarray, size: int) -> torch.Tensor:
        out = torch.zeros(len(ids), width, device=self.world.device)
        for values, places, weights in self._outputs(network, ids, size):
            out.index_add_(0, places, values * weights[:, None])
        return self.world.sum(out)

    def _classifier(self) -> Network:
        return classifier_pass(self.method.module, self.loader.decoder.pixels.dtype)

    def logits(self, ids: np.ndarray, size: int) -> torch.Tensor:
        return self._collect(self._classifier(), self.method.classes, ids, size)

    def features(self, ids: np.ndarray, size: int) -> torch.Tensor:
        backbone = self.method.module.backbone
        return self._collect(backbone.inference(self.loader.decoder.pixels.dtype), backbone.features, ids, size)

    @torch.no_grad()
    def score(
        self, ids: np.ndarray, labels: Labels, classes: list[str], size: int, *, confusion: bool = False
    ) -> dict[str, Any]:
        """Score the headline samples, each by its best label. Under `other` is the figure that was not chosen."""
        truth = labels.best()[ids]
        given = labels.given[ids]
        headline, other = headline_samples(self.dataset, ids)
        named = label_kind(labels, ids[headline])
        with_label = self.method.reads_given_label and named == "verified" and (given[headline] != ABSENT).any()
        readable = torch.from_numpy(given.clip(min=0)).to(self.world.device)
        predictions = torch.zeros(2, len(ids), dtype=torch.long, device=self.world.device)
        for logits, places, weights in self._outputs(self._classifier(), ids, size):
            corrected = self.method.predict_with_label(logits, readable[places]) if with_label else logits
            predictions.index_add_(1, places, torch.stack([logits.argmax(1), corrected.argmax(1)]) * weights.long())
        predicted = self.world.sum(predictions).cpu().numpy()
        beside = {}
        if other.any():
            beside["other"] = _accuracy((predicted[0] == truth)[other]) | {"labels": label_kind(labels, ids[other])}
        predicted = predicted[:, headline]
        truth = truth[headline]
        given = given[headline]
        right, right_with_label = predicted == truth
        totals, hits = (np.bincount(values, minlength=len(classes)).tolist() for values in (truth, truth[right]))
        result = {
            **_accuracy(right),
            "labels": named,
            "unscored": len(ids) - len(truth),
            **beside,
            "per_class": {
                name: {"samples": total, "correct": hit, "accuracy": hit / total if total else None}
                for name, total, hit in zip(classes, totals, hits, strict=True)
            },
        }
        if with_label:
            result["with_given_label"] = _accuracy(right_with_label[given != ABSENT])
        if confusion:
            result["confusion"] = np.unique(np.stack([truth, predicted[0]], 1), axis=0, return_counts=True)
        return result


def headline_samples(dataset: Dataset, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the ids for the headline score, and for the figure beside it. The second may be empty.

    A review picks suspects, so it changes labels, but never which samples count as the verified ones.
    """
    verified = dataset.came_verified[ids]
    everything = np.ones(len(ids), bool)
    if verified.all():
        return everything, ~everything
    covers_split = verified.sum() >= min(len(ids) / 2, _ENOUGH_VERIFIED)
    return (verified, everything) if covers_split else (everything, verified)


def label_kind(labels: Labels, ids: np.ndarray) -> str:
    """Return "verified" or "given" if these samples are all scored by such labels, and otherwise "best"."""
    is_verified = labels.verified[ids] != ABSENT
    return "verified" if is_verified.all() else "best" if is_verified.any() else "given"


def _accuracy(right: np.ndarray) -> dict[str, Any]:
    samples = len(right)
    correct = int(right.sum())
    interval = wilson_interval(correct, samples)
    return {"samples": samples, "correct": correct, "accuracy": correct / samples, "confidence_interval": interval}


def wilson_interval(correct: int, samples: int) -> list[float]:
    """Return the 95% score interval of a proportion."""
    centre = (correct + _Z_95**2 / 2) / (samples + _Z_95**2)
    radius = _Z_95 * math.sqrt(correct * (samples - correct) / samples + _Z_95**2 / 4) / (samples + _Z_95**2)
    return [max(centre - radius, 0.0), min(centre + radius, 1.0)]
