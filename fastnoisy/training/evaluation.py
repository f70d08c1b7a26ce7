"""Running a classifier over samples, each once on any number of ranks, and scoring it."""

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
from fastnoisy.training import temperature
from fastnoisy.training.predictions import Predictions, headline_samples, label_kind, summarise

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

    def score(
        self, ids: np.ndarray, labels: Labels, classes: list[str], size: int, *, fit_temperature: bool = False
    ) -> dict[str, Any]:
        """Return the accuracies of `predictions.summarise`, on those of the ids that have a class.

        `fit_temperature` adds the softmax "temperature" that suits the verified samples best, or 1 if they are few.
        Reviewed samples were picked as suspects, so they take no part in it.
        """
        ids = ids[labels.best(ids) != ABSENT]
        is_verified = self.dataset.came_verified[ids] & (labels.verified[ids] != ABSENT)
        if not (fit_temperature and is_verified.sum() >= temperature.FEWEST_SAMPLES):
            result = summarise(self.predict(ids, labels, size), self.dataset, labels, classes)
            return result | {"temperature": 1.0} if fit_temperature else result

        fit = temperature.TemperatureFit(self.world)
        truth = self._on_device(labels.best(ids))
        counts = self._on_device(is_verified)

        def observe(logits: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> None:
            fit.add(logits, truth[places], weights * counts[places])

        result = summarise(self.predict(ids, labels, size, observe=observe), self.dataset, labels, classes)
        return result | {"temperature": fit.result()}

    @torch.no_grad()
    def predict(
        self,
        ids: np.ndarray,
        labels: Labels,
        size: int,
        *,
        merged: np.ndarray | None = None,
        with_confidence: bool = False,
        observe: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None] | None = None,
    ) -> Predictions:
        """Classify the sorted ids in one pass, in memory that does not grow with the number of classes.

        `merged` has, for each of the network's classes, its number in `labels`. `observe` gets what `_outputs` yields.
        """
        truth = labels.best(ids)
        given = labels.given[ids]
        with_label = merged is None and self._scores_with_given_label(ids, labels)
        wanted = self._on_device(truth)
        readable = self._on_device(given.clip(min=0))
        targets = None if merged is None else self._on_device(merged)
        names = ["predicted"]
        names += ["with_given_label"] if with_label else []
        names += ["confidence", "in_top_five"] if with_confidence else []
        table = torch.zeros(len(names), len(ids), device=self.world.device)  # fp32 holds any class number exactly
        for logits, places, weights in self._outputs(self._classifier(), ids, size):
            logits = logits.float() if targets is None else _merge_classes(logits.float(), targets)
            columns = [logits.argmax(1)]
            if with_label:
                columns.append(self.method.predict_with_label(logits, readable[places]).argmax(1))
            if with_confidence:
                top_five = logits.topk(min(5, logits.shape[1])).indices
                columns += [logits.softmax(1).amax(1), (top_five == wanted[places, None]).any(1)]
            table.index_add_(1, places, torch.stack([column.float() for column in columns]) * weights)
            if observe is not None:
                observe(logits, places, weights)
        found = dict(zip(names, self.world.sum(table).cpu().numpy(), strict=True))
        return Predictions(
            ids,
            truth,
            found["predicted"].astype(np.int64),
            np.where(given != ABSENT, found["with_given_label"].astype(np.int64), ABSENT) if with_label else None,
            found["confidence"].astype(np.float64) if with_confidence else None,
            found["in_top_five"].astype(bool) if with_confidence else None,
        )

    def _scores_with_given_label(self, ids: np.ndarray, labels: Labels) -> bool:
        """A prediction that reads the given label can be checked only against a verified one."""
        if not self.method.reads_given_label:
            return False
        headline = ids[headline_samples(self.dataset, ids)[0]]
        return label_kind(labels, headline) == "verified" and bool((labels.given[headline] != ABSENT).any())

    def _on_device(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.world.device, torch.long)


def _merge_classes(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return logits under which a merged class has the summed probability of its parts."""
    merged = logits.new_zeros(len(logits), int(targets.max()) + 1)
    return merged.index_add_(1, targets, logits.softmax(1)).log()
