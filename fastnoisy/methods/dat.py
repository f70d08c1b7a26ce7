"""Discrepant Adversarial Training (Qu, Mo and Niu, CVPR 2021), in one pass over the noisy and the clean batch.

Algorithm 1 takes its four gradients at the same weights, so they can be summed:

    backbone   noisy CE of both heads + clean CE of the head + beta L_dis
    head       noisy CE + clean CE
    rival      noisy CE - alpha L_dis
"""

from dataclasses import replace

import numpy as np
import torch

from fastnoisy.batches import Batch, Stream
from fastnoisy.errors import FastnoisyError
from fastnoisy.hashing import shuffled
from fastnoisy.kernels import discrepancy_loss
from fastnoisy.methods.base import Method, Services, Stage, Tensors, cross_entropy
from fastnoisy.models.backbone import Backbone
from fastnoisy.models.classifier import Classifier, Head, scale_gradient
from fastnoisy.shards.labels import Labels


class TwoHeads(Classifier):
    beta: torch.Tensor

    def __init__(self, backbone: Backbone, classes: int, alpha: float) -> None:
        super().__init__(backbone, classes)
        self.rival, self.alpha = Head(backbone.features, classes), alpha
        self.register_buffer("beta", torch.zeros(()), persistent=False)

    def forward(self, batch: Batch) -> Tensors:
        """Return the head's logits, the rival's on the noisy rows, and both heads' for L_dis on the clean rows."""
        features = self.backbone(batch.images)
        noisy, clean = features.split(list(batch.rows))
        clean = scale_gradient(clean, self.beta)
        return self.head(features), self.rival(noisy), self.head(clean, gain=0), self.rival(clean, gain=-self.alpha)


class Dat(Method):
    uses_verified = True
    module: TwoHeads

    def build_module(self, backbone: Backbone) -> TwoHeads:
        return TwoHeads(backbone, self.classes, self.settings.dat.alpha)

    @classmethod
    def check(cls, labels: Labels, classes: int) -> None:
        if len(labels.with_any()) < 2:
            raise FastnoisyError(
                "The method dat needs at least 2 training samples. Add data, or raise --train-fraction."
            )

    def prepare(self, labels: Labels, services: Services) -> None:
        self.ids, self.clean_ids = shuffled(labels.with_any(), self.settings.seed, "rotation"), labels.with_verified()
        self.labels, self.has_clean = torch.tensor(labels.best(), device=services.device), len(self.clean_ids) > 0

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        main = self.main_stream(self.ids)
        if self.has_clean:
            return [main, self.second_stream(self.clean_ids, main)]
        # Section 3.4: a part of the data stands in for the clean set, and its labels rest for this epoch.
        second = self.second_stream(self.ids, main)
        resting = max(1, len(self.ids) * second.batch_size // (main.batch_size + second.batch_size))
        ids = np.roll(self.ids, -epoch * resting)
        return [self.main_stream(ids[resting:]), replace(second, ids=ids[:resting], draws=None)]

    def start_step(self, progress: float) -> None:
        ramp = self.settings.dat.beta_ramp
        self.module.beta.fill_(self.settings.dat.beta * (min(progress / ramp, 1) if ramp else 1))

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits, rival, clean_a, clean_b = outputs
        labels, weights, n = self.labels[batch.ids], batch.weights, batch.rows[0]
        terms = {
            "noisy_ce": cross_entropy(logits[:n], labels[:n], weights[:n]),
            "rival_ce": cross_entropy(rival, labels[:n], weights[:n]),
            "discrepancy": discrepancy_loss(clean_a, clean_b, self.settings.kernels, weights=weights[n:]),
        }
        if self.has_clean:
            terms["clean_ce"] = cross_entropy(logits[n:], labels[n:], weights[n:])
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}
