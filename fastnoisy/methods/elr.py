"""Early-learning regularisation (Liu et al., NeurIPS 2020): CE + lambda log(1 - <p, t>), t a running mean of p."""

import torch

from fastnoisy.loading.batches import Batch
from fastnoisy.methods.base import GivenLabelMethod, Services, Tensors, cross_entropy
from fastnoisy.methods.sample_table import SampleTable
from fastnoisy.shards.labels import Labels


class Elr(GivenLabelMethod):
    replayable = True

    def prepare(self, labels: Labels, services: Services) -> None:
        super().prepare(labels, services)
        self.targets = self.state.targets = SampleTable(len(labels.given), self.classes, services.cluster)

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        targets = self.targets.read(batch.ids).lerp(outputs[0].detach().softmax(1), 1 - self.settings.elr.momentum)
        self.targets.write(batch, targets)
        return outputs[0], targets

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits, targets = outputs
        agreement = (logits.softmax(1) * targets).sum(1).clamp(max=1 - 1e-4)  # keeps log(1 - agreement) finite
        ce = cross_entropy(logits, self.given[batch.ids], batch.weights)
        pull = (-agreement).log1p() @ batch.weights
        return {"loss": ce + self.settings.elr.strength * pull, "ce": ce}
