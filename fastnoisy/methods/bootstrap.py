"""Bootstrapping (Reed et al., ICLR workshop 2015): the target is beta y + (1 - beta) p, or its argmax in place of p."""

import torch

from fastnoisy.loading.batches import Batch
from fastnoisy.methods.base import GivenLabelMethod, Tensors, cross_entropy, entropy


class Bootstrap(GivenLabelMethod):
    replayable = True

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits = outputs[0]
        own = self.settings.bootstrap
        # The defaults are the paper's.
        beta = (0.8 if own.hard else 0.95) if own.beta is None else own.beta
        # Cross-entropy against p itself is the entropy. p is not detached, because then this gradient would be zero.
        predicted = -logits.log_softmax(1).amax(1) if own.hard else entropy(logits)
        given = cross_entropy(logits, self.given[batch.ids], batch.weights)
        return {"loss": beta * given + (1 - beta) * (predicted * batch.weights).sum()}
