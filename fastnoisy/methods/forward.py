"""Forward correction (Patrini et al., CVPR 2017): the loss is -log (p T)[given], with T[true] = P(given | true)."""

import numpy as np
import torch

from fastnoisy.loading.batches import Batch
from fastnoisy.methods.base import VERIFIED_FOR_EACH_CLASS, GivenLabelMethod, Services, Stage, Tensors
from fastnoisy.methods.confusion import check_size, estimate_confusion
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
"""200 MB in fp32. Larger data is subsampled for the search for anchors."""


class Forward(GivenLabelMethod):
    uses_verified = True
    replayable = True

    @classmethod
    def check(cls, labels: Labels, classes: int) -> None:
        super().check(labels, classes)
        check_size("forward", classes)

    def prepare(self, labels: Labels, services: Services) -> None:
        super().prepare(labels.without_verified(), services)
        is_counted = len(labels.without_reviewed().with_both()) >= VERIFIED_FOR_EACH_CLASS * self.classes
        confusion = estimate_confusion(labels, self.classes) if is_counted else np.eye(self.classes)
        self.warm_up = (
            0 if is_counted else min(max(round(_WARM_UP * self.settings.epochs), 1), self.settings.epochs - 1)
        )
        self.confusion = self.remember("confusion", torch.tensor(confusion, device=services.device).float())

    def stages(self) -> list[Stage]:
        """During the warm-up T is the identity, so the loss is plain cross-entropy."""
        return [Stage("warm-up", self.warm_up), Stage("corrected", self.settings.epochs - self.warm_up)]

    def end_epoch(self, epoch: int, services: Services) -> None:
        if epoch + 1 == self.warm_up:
            given = self.given.cpu().numpy()
            count = min(len(self.ids), _MOST_LOGITS // self.classes)
            ids = stratified(self.ids, given[self.ids], count, self.settings.seed, "anchors")
            self.confusion.copy_(anchor_confusion(services.logits(ids).softmax(1), self.given[ids]))

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        log_likelihood = self.confusion.T[self.given[batch.ids]].clamp(min=1e-12).log()
        return {"loss": -((outputs[0].log_softmax(1) + log_likelihood).logsumexp(1) * batch.weights).sum()}


def anchor_confusion(probabilities: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    """Return T. Row i is the prediction for class i's anchor, or the identity's row if no image has that label."""
    counts = torch.bincount(given, minlength=probabilities.shape[1])
    depths = (_ANCHOR_DEPTH * counts).long()
    ranking = probabilities.topk(int(depths.max()) + 1, dim=0).indices
    rows = probabilities[ranking.gather(0, depths[None])[0]]
    return torch.where(counts[:, None] > 0, rows, torch.eye(len(counts), device=rows.device))
