"""Forward correction (Patrini et al., CVPR 2017): the loss is -log (p T)[given], with T[true] = P(given | true)."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn

from fastnoisy.loading.batches import Batch
from fastnoisy.methods.base import VERIFIED_FOR_EACH_CLASS, GivenLabelMethod, Services, Stage, Tensors
from fastnoisy.methods.confusion import estimate_confusion
from fastnoisy.models.bayes_expert import BayesExpert
from fastnoisy.models.confusion import Confusion
from fastnoisy.randomness import stratified
from fastnoisy.shards.labels import Labels

_WARM_UP = 0.3
"""The share of the epochs with plain cross-entropy: enough to learn the classes, and early enough not to memorise."""
_ANCHOR_DEPTH = 0.3
"""Chooses a class's anchor point: the image whose prediction becomes that class's row of T.

All images are ranked by their probability of the class. If n images have its label, the anchor is at rank 0.3 n, since
the very top is over-confident. For ten equal classes that is the paper's 97th percentile; it also suits rare classes.
"""
_MOST_LOGITS = 50_000_000
"""At a time: 200 MB in fp32. Anchors are sought among as many images as that allows, or among more if needed."""
_IMAGES_FOR_EACH_CLASS = 20
"""With thousands of classes, the search for anchors still needs some images of each."""
_LEAST_PROBABILITY = 1e-12
"""Stands in for a 0 in T, whose logarithm would make the gradient NaN."""


class Forward(GivenLabelMethod):
    uses_verified = True
    replayable = True

    def prepare(self, labels: Labels, services: Services) -> None:
        super().prepare(labels.without_verified(), services)
        if len(labels.without_reviewed().with_both()) >= VERIFIED_FOR_EACH_CLASS * self.classes:
            confusion = estimate_confusion(labels, self.classes)
            self.warm_up = 0
        else:
            confusion = Confusion.symmetric(self.classes, 0, services.device)
            self.warm_up = min(max(round(_WARM_UP * self.settings.epochs), 1), self.settings.epochs - 1)
        self.labeller = self.state.labeller = BayesExpert(self.classes).to(services.device)
        self.labeller.assign(confusion, least=_LEAST_PROBABILITY)
        self.state.register_load_state_dict_pre_hook(_upgrade)

    def stages(self) -> list[Stage]:
        """During the warm-up T is the identity, so the loss is plain cross-entropy."""
        return [Stage("warm-up", self.warm_up), Stage("corrected", self.settings.epochs - self.warm_up)]

    def end_epoch(self, epoch: int, services: Services) -> None:
        if epoch + 1 == self.warm_up:
            given = self.given.cpu().numpy()
            count = min(len(self.ids), max(_MOST_LOGITS // self.classes, _IMAGES_FOR_EACH_CLASS * self.classes))
            ids = stratified(self.ids, given[self.ids], count, self.settings.seed, "anchors")
            counts = torch.bincount(self.given[ids], minlength=self.classes)
            self.labeller.assign(anchor_confusion(services.logits, ids, counts), least=_LEAST_PROBABILITY)

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        log_joint = self.labeller(outputs[0].log_softmax(1), self.given[batch.ids])
        return {"loss": -(log_joint.logsumexp(1) * batch.weights).sum()}


def _upgrade(state: nn.Module, saved: dict[str, torch.Tensor], *_: object) -> None:
    """A checkpoint of format version 2 has T itself."""
    if "confusion" in saved:
        saved["labeller.evidence"] = saved.pop("confusion").T.clamp(min=_LEAST_PROBABILITY).log()


def anchor_confusion(logits: Callable[[np.ndarray], torch.Tensor], ids: np.ndarray, counts: torch.Tensor) -> Confusion:
    """Return T. Row i is the prediction for class i's anchor, or the identity's row if no image has that label.

    `logits` takes sorted ids, and `counts` says how many of `ids` have each label.
    """
    classes = len(counts)
    at_once = _MOST_LOGITS // classes
    depths = (_ANCHOR_DEPTH * counts).long().clamp(max=at_once)
    anchors = _ids_at_depths(logits, np.split(ids, range(at_once, len(ids), at_once)), depths)
    with_anchor = counts.nonzero()[:, 0]

    def blocks() -> Iterator[torch.Tensor]:
        for true in with_anchor.split(at_once):
            distinct, places = anchors[true].unique(return_inverse=True)
            yield logits(distinct.cpu().numpy()).softmax(1)[places]

    return Confusion.of_rows(blocks(), with_anchor)


def _ids_at_depths(
    logits: Callable[[np.ndarray], torch.Tensor], parts: list[np.ndarray], depths: torch.Tensor
) -> torch.Tensor:
    """For each class, rank the images by their probability of it, and return the id at that class's depth."""
    deepest = int(depths.max())
    best = torch.empty(0, len(depths), device=depths.device)
    best_ids = depths.new_empty(0, len(depths))
    for part in parts:
        probabilities = torch.cat([best, logits(part).softmax(1)])
        own_ids = torch.from_numpy(part).to(depths)[:, None].expand(-1, len(depths))
        best, places = probabilities.topk(min(deepest + 1, len(probabilities)), dim=0)
        best_ids = torch.cat([best_ids, own_ids]).gather(0, places)
    return best_ids.gather(0, depths[None])[0]
