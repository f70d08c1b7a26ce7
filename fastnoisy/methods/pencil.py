"""PENCIL (Yi and Wu, CVPR 2019): each sample has a label distribution, which follows the gradient of the loss.

It has three phases:

1. Cross-entropy on the given labels.
2. KL(prediction || labels) + compatibility + entropy, while the label distributions are updated.
3. KL alone, with the label distributions fixed.
"""

import torch

from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.methods.base import GivenLabelMethod, Services, Stage, Tensors, cross_entropy, entropy, one_hot
from fastnoisy.methods.sample_table import SampleTable
from fastnoisy.shards.labels import Labels

_PHASE_ENDS = (0.5, 0.8)
"""Shares of the run. The paper's are 22% and 62% of 320 epochs, but a short run needs longer with cross-entropy."""
_FIRST_LOGIT = 4.0
"""The given label's initial logit. The paper has 10, but KL to so sharp a label learns too slowly for a short run."""
_TRAVEL = 61.0
"""The labels' learning rate summed over phase 2, which we spread over our own number of epochs.

The authors take 130 epochs at a rate of 600, on a loss averaged over 128 samples and 10 classes: 130 * 600 / 1280.
"""
_FASTEST = 2.0
"""The cap on the labels' learning rate. A larger step overshoots."""


class Pencil(GivenLabelMethod):
    replayable = True

    def prepare(self, labels: Labels, services: Services) -> None:
        super().prepare(labels, services)
        self.shifts = self.state.shifts = SampleTable(len(labels.given), self.classes, services.cluster)
        self.start, self.end = (max(round(share * self.settings.epochs), 1) for share in _PHASE_ENDS)
        moves = max(self.end - self.start, 1)
        self.rate = min(_TRAVEL / moves, _FASTEST)
        self.first_logit = min(_FIRST_LOGIT, self.rate * moves)  # so a short run can still overturn a label
        # The weights of the cross-entropy, KL and entropy terms. A tensor, so that a CUDA graph sees it change.
        self.phase = torch.zeros(3, device=services.device)

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        self.is_moving = self.start <= epoch < self.end
        self.phase.copy_(torch.tensor([epoch < self.start, epoch >= self.start, self.is_moving]))
        return super().start_epoch(epoch, stage)

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        shifts = self.shifts.read(batch.ids)
        given = one_hot(self.given[batch.ids], self.classes)
        label_logits = self.first_logit * given + shifts
        if self.is_moving:
            labels = label_logits.softmax(1)
            predicted = outputs[0].detach().softmax(1)
            # The gradient of the KL and compatibility terms with respect to the label logits.
            gradient = labels - predicted + self.settings.pencil.compatibility * (labels - given)
            self.shifts.write(batch, shifts - self.rate * gradient)
        return outputs[0], label_logits.log_softmax(1)

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits, log_labels = outputs
        spread = (entropy(logits) * batch.weights).sum()
        kl = -((logits.softmax(1) * log_labels).sum(1) * batch.weights).sum() - spread
        terms = [cross_entropy(logits, self.given[batch.ids], batch.weights), kl, self.settings.pencil.entropy * spread]
        return {"loss": (self.phase * torch.stack(terms)).sum()}
