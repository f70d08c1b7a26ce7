"""DAT as its authors' code trains it with no clean labels: the control for fastnoisy's `dat`.

    fastnoisy train DATA RUN --method benchmarks.papers.authors_dat:AuthorsDat --dat.alpha 0.005 --dat.beta 30

    even steps   the backbone and both heads descend both heads' cross-entropy
    odd steps    the head descends its cross-entropy, the rival ascends alpha L_dis, the backbone descends beta L_dis

The authors take an odd step's three updates in turn, each after a forward pass of its own. Here they share one pass.
Their L_dis depends on the whole batch, so run this on one rank, without --accumulation.
"""

import torch
from torch import nn

from fastnoisy.errors import FastnoisyError
from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.loading.order import steps_in_epoch
from fastnoisy.methods.base import GivenLabelMethod, Services, Stage, Tensors, cross_entropy
from fastnoisy.models.backbone import Backbone
from fastnoisy.models.classifier import Classifier, TwoLayerHead, scale_gradient
from fastnoisy.shards.labels import Labels

_HEAD_WIDTH = 64
_EPSILON = 1e-6
"""The authors add it inside the entropy's logarithm."""


class NormalisedHead(TwoLayerHead):
    """Linear, BatchNorm, ReLU, linear."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, _HEAD_WIDTH, classes)
        self.norm = nn.BatchNorm1d(_HEAD_WIDTH, affine=False)
        self.scale = nn.Parameter(torch.ones(_HEAD_WIDTH))
        self.shift = nn.Parameter(torch.zeros(_HEAD_WIDTH))

    def last_layer(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.last.last_layer(self._hidden(features, 1))

    def forward(self, features: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        """`gain` scales the gradient of all the head's own weights, BatchNorm's among them."""
        return self.last(self._hidden(features, gain), gain)

    def _hidden(self, features: torch.Tensor, gain: float) -> torch.Tensor:
        normalised = self.norm(self.hidden(features, gain))
        return (normalised * scale_gradient(self.scale, gain) + scale_gradient(self.shift, gain)).relu()


class AlternatingHeads(Classifier):
    is_even: torch.Tensor

    def __init__(self, backbone: Backbone, classes: int, alpha: float, beta: float) -> None:
        super().__init__(backbone, classes)
        self.head = NormalisedHead(backbone.features, classes)
        self.rival = NormalisedHead(backbone.features, classes)
        self.alpha = alpha
        self.beta = beta
        self.register_buffer("is_even", torch.ones(()), persistent=False)

    def forward(self, batch: Batch) -> Tensors:
        """Return both heads' logits for cross-entropy, and then for L_dis."""
        features = self.backbone(batch.images)
        labelled = scale_gradient(features, self.is_even)
        matched = scale_gradient(features, self.beta)
        return self.head(labelled), self.rival(labelled), self.head(matched, 0), self.rival(matched, -self.alpha)


class AuthorsDat(GivenLabelMethod):
    replayable = True
    module: AlternatingHeads

    def build_module(self, backbone: Backbone) -> AlternatingHeads:
        own = self.settings.dat
        if own.beta is None:
            raise FastnoisyError("The authors' DAT has no rule for beta. Give --dat.beta; theirs is from 30 to 60.")
        return AlternatingHeads(backbone, self.classes, own.alpha, own.beta)

    def prepare(self, labels: Labels, services: Services) -> None:
        if services.cluster.size > 1 or self.settings.accumulation > 1:
            raise FastnoisyError(
                "The authors' DAT needs the whole batch in one pass. Use one rank and no accumulation."
            )
        super().prepare(labels, services)

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        streams = super().start_epoch(epoch, stage)
        self.steps = steps_in_epoch(streams)
        return streams

    def start_step(self, progress: float) -> None:
        step_in_epoch = int(progress * self.settings.epochs * self.steps) % self.steps
        self.module.is_even.fill_(step_in_epoch % 2 == 0)

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits, rival, first, second = outputs
        given = self.given[batch.ids]
        is_even = self.module.is_even
        ce = cross_entropy(logits, given, batch.weights)
        rival_ce = cross_entropy(rival, given, batch.weights)
        discrepancy = batch_discrepancy(first, second, batch.weights > 0)
        return {"loss": ce + is_even * rival_ce + (1 - is_even) * discrepancy, "noisy_ce": ce}


def batch_discrepancy(first: torch.Tensor, second: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
    """Return the authors' L_dis. Its first softmax runs over the batch, so the rows that only fill it are masked."""
    a, b = (logits.masked_fill(~is_real[:, None], -torch.inf).softmax(0) for logits in (first, second))
    log_p = a.log_softmax(1)
    log_q = b.log_softmax(1)
    both_divergences = ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum()
    entropies = -(a * (a + _EPSILON).log() + b * (b + _EPSILON).log()).sum()
    return both_divergences + entropies / (is_real.sum() * a.shape[1])
