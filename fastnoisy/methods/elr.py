"""Early-learning regularisation (Liu et al., NeurIPS 2020): CE + lambda log(1 - <p, t>), t a running mean of p."""

import torch

from fastnoisy.loading.batches import Batch
from fastnoisy.methods.base import Services, Tensors, cross_entropy
from fastnoisy.methods.probe import WaitingMethod
from fastnoisy.methods.sample_table import SampleTable
from fastnoisy.shards.labels import Labels

_SHARE_UNASKED = 1 / 3
"""Of lambda, reached at the end of a run that never memorises. It is the authors' lambda for asymmetric noise."""


class Elr(WaitingMethod):
    replayable = True

    def waits(self) -> bool:
        return self.settings.elr.wait

    def prepare(self, labels: Labels, services: Services) -> None:
        super().prepare(labels, services)
        self.targets = self.state.targets = SampleTable(len(labels.given), self.classes, services.cluster)
        self.strength = torch.zeros((), device=services.device)

    def start_step(self, progress: float) -> None:
        super().start_step(progress)
        self.strength.copy_(self.settings.elr.strength * self.probe.need().clamp(min=_SHARE_UNASKED * progress))

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        super().between(outputs, batch)
        targets = self.targets.read(batch.ids).lerp(outputs[0].detach().softmax(1), 1 - self.settings.elr.momentum)
        self.targets.write(batch, targets)
        return outputs[0], targets

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits, targets = outputs
        agreement = (logits.softmax(1) * targets).sum(1).clamp(max=1 - 1e-4)  # keeps log(1 - agreement) finite
        weights = self.probe.weights(batch)
        ce = cross_entropy(logits, self.given[batch.ids], weights)
        pull = (-agreement).log1p() @ weights
        return {"loss": ce + self.strength * pull, "ce": ce}
