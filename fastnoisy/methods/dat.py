"""Discrepant Adversarial Training (Qu, Mo and Niu, CVPR 2021), in one pass over the noisy and the clean batch.

Algorithm 1 takes its four gradients at the same weights, so they can be summed:

    backbone   noisy CE of both heads + clean CE of the head + beta L_dis
    head       noisy CE + clean CE
    rival      noisy CE - alpha L_dis

The rival is the paper's second head. L_dis is the discrepancy between the two heads on the clean batch (equation 9).
"""

from dataclasses import replace

import numpy as np
import torch

from fastnoisy.errors import FastnoisyError
from fastnoisy.kernels import discrepancy_loss
from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.methods.base import Method, Services, Stage, Tensors, cross_entropy, entropy
from fastnoisy.methods.noise_rate import NoiseRate
from fastnoisy.models.backbone import Backbone
from fastnoisy.models.classifier import Classifier, build_head, scale_gradient
from fastnoisy.randomness import shuffled
from fastnoisy.settings.methods import DatSettings
from fastnoisy.shards.labels import Labels

_GAIN = 40
"""Beta is multiplied by 1 + _GAIN * (the share of wrong labels memorised), so it doubles at 2.5%. A heuristic."""
_HIGHEST_BETA = 10
"""It bounds that feedback, so that the discrepancy cannot swamp the cross-entropy."""


class TwoHeads(Classifier):
    beta: torch.Tensor

    def __init__(self, backbone: Backbone, classes: int, settings: DatSettings) -> None:
        super().__init__(backbone, classes, settings.head_width)
        self.rival = build_head(backbone.features, classes, settings.head_width)
        self.alpha = settings.alpha
        self.register_buffer("beta", torch.zeros(()), persistent=False)

    def forward(self, batch: Batch) -> Tensors:
        """Return the head's logits, the rival's on the noisy rows, and both heads' for L_dis on the clean rows."""
        features = self.backbone(batch.images)
        noisy, clean = features.split(list(batch.rows))
        # L_dis's gradient is scaled by beta for the backbone, 0 for the head, -alpha for the rival.
        clean = scale_gradient(clean, self.beta)
        return self.head(features), self.rival(noisy), self.head(clean, gain=0), self.rival(clean, gain=-self.alpha)


class Dat(Method):
    uses_verified = True
    replayable = True
    module: TwoHeads

    def build_module(self, backbone: Backbone) -> TwoHeads:
        return TwoHeads(backbone, self.classes, self.settings.dat)

    @classmethod
    def check(cls, labels: Labels, classes: int) -> None:
        if len(labels.with_any()) < 2:
            raise FastnoisyError(
                "The method dat needs at least 2 training samples. Add data, or raise --train-fraction."
            )

    def prepare(self, labels: Labels, services: Services) -> None:
        self.ids, self.clean_ids = shuffled(labels.with_any(), self.settings.seed, "rotation"), self.clean_set(labels)
        self.labels = torch.tensor(labels.best(), device=services.device)
        self.has_clean = len(self.clean_ids) > 0
        self.noise = self.state.noise = NoiseRate(services.cluster)

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        main = self.main_stream(self.ids)
        if self.has_clean:
            return [main, self.second_stream(self.clean_ids, main)]
        # Section 3.4: a part of the data stands in for the clean set, without its labels. It rotates each epoch.
        second = self.second_stream(self.ids, main)
        resting = max(1, len(self.ids) * second.batch_size // (main.batch_size + second.batch_size))
        ids = np.roll(self.ids, -epoch * resting)
        return [self.main_stream(ids[resting:]), replace(second, ids=ids[:resting], draws=None)]

    def start_step(self, progress: float) -> None:
        """Set beta. Unless the user fixed it, it follows the estimated noise rate, and rises with memorisation."""
        own = self.settings.dat
        risen = min(progress / own.beta_ramp, 1) if own.beta_ramp else 1
        if own.beta is not None:
            self.module.beta.fill_(own.beta * risen)
            return
        self.noise.start_step(progress)
        rate = self.noise.value()
        # It is 0 on clean labels and 1 at 50% noise. Beyond that it falls, so as not to drown the few right labels.
        calm = 4 * rate * (1 - rate)
        self.module.beta.copy_((risen * calm * (1 + _GAIN * self.noise.memorised())).clamp(max=_HIGHEST_BETA))

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        if self.settings.dat.beta is None:
            n = batch.rows[0]
            self.noise.observe(outputs[0][:n], self.labels[batch.ids[:n]], batch.weights[:n])
        return outputs

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits, rival, clean_a, clean_b = outputs
        labels = self.labels[batch.ids]
        weights = batch.weights
        n = batch.rows[0]
        discrepancy = discrepancy_loss(clean_a, clean_b, self.settings.kernels, weights=weights[n:])
        own = self.settings.dat
        if (own.jsd, own.entropy) != (1, 1):
            # The fused loss is JSD + entropies. Take the two apart to weight them.
            entropies = ((entropy(clean_a) + entropy(clean_b)) * weights[n:]).sum()
            discrepancy = own.jsd * (discrepancy - entropies) + own.entropy * entropies
        terms = {
            "noisy_ce": cross_entropy(logits[:n], labels[:n], weights[:n]),
            "rival_ce": cross_entropy(rival, labels[:n], weights[:n]),
            "discrepancy": discrepancy,
        }
        if self.has_clean:
            terms["clean_ce"] = cross_entropy(logits[n:], labels[n:], weights[n:])
        return {"loss": torch.stack(list(terms.values())).sum(), **terms, "beta": self.module.beta * weights[:n].sum()}
