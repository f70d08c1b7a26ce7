"""PENCIL (Yi and Wu, CVPR 2019): each sample has a label distribution, which follows the gradient of the loss.

First cross-entropy; then KL(prediction || labels) + compatibility + entropy, with the labels moving; then KL alone.
"""

import torch

from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.methods.base import GivenLabelMethod, Services, Stage, Tensors, cross_entropy, entropy, one_hot
from fastnoisy.methods.sample_table import SampleTable
from fastnoisy.shards.labels import Labels

_PHASE_ENDS = (0.5, 0.8)
_FIRST_LOGIT = 4.0
"""The paper has 70 and 200 of 320 epochs, and 10. KL to sharp labels learns too slowly for a short run."""
_TRAVEL = 61.0
"""The sum of a label's rates over the authors' run: 130 epochs at 600, on a mean over 128 samples x 10 classes."""
_FASTEST = 2.0
"""A larger step overshoots."""


class Pencil(GivenLabelMethod):
    replayable = True

    def prepare(self, labels: Labels, services: Services) -> None:
        super().prepare(labels, services)
        self.shifts = self.state.shifts = SampleTable(len(labels.given), self.classes, services.cluster)
        self.start, self.end = (max(round(share * self.settings.epochs), 1) for share in _PHASE_ENDS)
        moves = max(self.end - self.start, 1)
        self.rate = min(_TRAVEL / moves, _FASTEST)
        self.first_logit = min(_FIRST_LOGIT, self.rate * moves)  # a short run's labels must start within reach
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
            gradient = labels - predicted + self.settings.pencil.compatibility * (labels - given)
            self.shifts.write(batch, shifts - self.rate * gradient)
        return outputs[0], label_logits.log_softmax(1)

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits, log_labels = outputs
        spread = (entropy(logits) * batch.weights).sum()
        kl = -((logits.softmax(1) * log_labels).sum(1) * batch.weights).sum() - spread
        terms = [cross_entropy(logits, self.given[batch.ids], batch.weights), kl, self.settings.pencil.entropy * spread]
        return {"loss": (self.phase * torch.stack(terms)).sum()}
