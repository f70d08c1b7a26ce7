"""PENCIL (Yi and Wu, CVPR 2019): each sample has a label distribution, which follows the gradient of the loss.

It has three phases:

1. Cross-entropy on the given labels.
2. KL(prediction || labels) + compatibility + entropy, while the label distributions are updated.
3. KL alone, with the label distributions fixed.
"""

import torch

from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.methods.base import Services, Stage, Tensors, cross_entropy, entropy, one_hot
from fastnoisy.methods.probe import WaitingMethod
from fastnoisy.methods.sample_table import SampleTable
from fastnoisy.shards.labels import Labels

_PHASE_ENDS = (0.5, 0.8)
"""Shares of the run. The paper's are 22% and 62% of 320 epochs, but a short run needs longer with cross-entropy."""
_LATEST_PHASE_ENDS = (0.75, 0.9)
"""With a probe, which ends the first phase as soon as the network memorises. KL learns little that is new."""
_FIRST_LOGIT = 4.0
"""The given label's initial logit. The paper has 10, but KL to so sharp a label learns too slowly for a short run."""
_TRAVEL = 61.0
"""The labels' learning rate summed over phase 2, which we spread over our own number of epochs.

The authors take 130 epochs at a rate of 600, on a loss averaged over 128 samples and 10 classes: 130 * 600 / 1280.
"""
_FASTEST = 2.0
"""The cap on the labels' learning rate. A larger step overshoots."""
_NEVER = 2**31 - 1


class Pencil(WaitingMethod):
    replayable = True

    def waits(self) -> bool:
        return self.settings.pencil.wait

    def prepare(self, labels: Labels, services: Services) -> None:
        super().prepare(labels, services)
        self.shifts = self.state.shifts = SampleTable(len(labels.given), self.classes, services.cluster)
        self.onset = self.remember("onset", torch.tensor(_NEVER))  # the epochs after which memorising began
        # The weights of the cross-entropy, KL and entropy terms. A tensor, so that a CUDA graph sees it change.
        self.phase = torch.zeros(3, device=services.device)

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        shares = _LATEST_PHASE_ENDS if self.probe.is_used else _PHASE_ENDS
        latest_start, self.end = (max(round(share * self.settings.epochs), 1) for share in shares)
        self.start = min(latest_start, int(self.onset))
        moves = max(self.end - self.start, 1)
        self.rate = min(_TRAVEL / moves, _FASTEST)
        self.first_logit = min(_FIRST_LOGIT, self.rate * moves)  # so a short run can still overturn a label
        self.is_moving = self.start <= epoch < self.end
        self.phase.copy_(torch.tensor([epoch < self.start, epoch >= self.start, self.is_moving]))
        return super().start_epoch(epoch, stage)

    def end_epoch(self, epoch: int, services: Services) -> None:
        if self.probe.is_used and self.probe.need() > 0:
            self.onset.clamp_(max=epoch + 1)

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        super().between(outputs, batch)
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
        weights = self.probe.weights(batch)
        spread = (entropy(logits) * weights).sum()
        kl = -((logits.softmax(1) * log_labels).sum(1) * weights).sum() - spread
        terms = [cross_entropy(logits, self.given[batch.ids], weights), kl, self.settings.pencil.entropy * spread]
        return {"loss": (self.phase * torch.stack(terms)).sum()}
