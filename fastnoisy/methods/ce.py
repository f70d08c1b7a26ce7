"""Cross-entropy on the given labels: the baseline that trusts them."""

import torch

from fastnoisy.loading.batches import Batch
from fastnoisy.methods.base import GivenLabelMethod, Tensors, cross_entropy


class CrossEntropy(GivenLabelMethod):
    replayable = True

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        return {"loss": cross_entropy(outputs[0], self.given[batch.ids], batch.weights)}
