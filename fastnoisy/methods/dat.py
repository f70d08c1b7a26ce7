"""Discrepant Adversarial Training (Qu, Mo and Niu, CVPR 2021), in one pass over the noisy and the clean batch.

Algorithm 1 takes its four gradients at the same weights, so they can be summed:

    backbone   noisy CE of both heads + clean CE of the head + beta L_dis
    head       noisy CE + clean CE
    rival      noisy CE - alpha L_dis

The rival is the paper's second head. L_dis is the discrepancy between the two heads (equation 9). The paper takes it on
the clean batch, as `--dat.strict` does. By default it is on every row, since the noisy ones are what gets memorised.
"""

from dataclasses import replace

import numpy as np
import torch

from fastnoisy.errors import FastnoisyError
from fastnoisy.kernels import discrepancy_loss
from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.methods.base import Method, Services, Stage, Tensors, cross_entropy, entropy
from fastnoisy.methods.clean_stream import clean_ratio, clean_weight
from fastnoisy.methods.noise_rate import NoiseRate
from fastnoisy.methods.probe import ONSET, Probe
from fastnoisy.models.backbone import Backbone
from fastnoisy.models.classifier import Classifier, build_head, scale_gradient
from fastnoisy.randomness import shuffled
from fastnoisy.settings.methods import DatSettings
from fastnoisy.shards.labels import Labels

_GAIN = 40
"""What beta gains for each share of the labels that is memorised: 1 for 2.5%. A heuristic."""
_HIGHEST_BETA = 10
"""It bounds that feedback, so that the discrepancy cannot swamp the cross-entropy."""


class TwoHeads(Classifier):
    beta: torch.Tensor

    def __init__(self, backbone: Backbone, classes: int, settings: DatSettings) -> None:
        super().__init__(backbone, classes, settings.head_width)
        self.rival = build_head(backbone.features, classes, settings.head_width)
        self.alpha = settings.alpha
        self.matches_all = False
        """Whether L_dis is on the noisy rows too."""
        self.register_buffer("beta", torch.zeros(()), persistent=False)

    def forward(self, batch: Batch) -> Tensors:
        """Return the head's logits, the rival's on the noisy rows, and both heads' for L_dis."""
        features = self.backbone(batch.images)
        noisy = features[: batch.rows[0]]
        # L_dis's gradient is scaled by beta for the backbone, 0 for the head, -alpha for the rival.
        matched = scale_gradient(features if self.matches_all else features[batch.rows[0] :], self.beta)
        return self.head(features), self.rival(noisy), self.head(matched, gain=0), self.rival(matched, gain=-self.alpha)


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
        own = self.settings.dat
        self.is_strict = own.strict or labels.holds_out_by_id  # a run of a released format goes on as it began
        self.module.matches_all = not self.is_strict
        self.training_labels = labels
        self.services = services
        self.ids = labels.with_any()
        self.clean_ids = self.clean_set(labels)
        self.labels = torch.tensor(labels.best(), device=services.device)
        self.has_clean = len(self.clean_ids) > 0
        self.clean_weight = 1.0
        if not self.is_strict:
            self.clean_weight = clean_weight(labels, len(self.clean_ids), len(self.ids), self.classes)
        self.noise = self.state.noise = NoiseRate(services.cluster)
        wants_probe = own.beta is None and not self.is_strict
        self.probe = self.state.probe = Probe(labels, self.settings, services.cluster, is_wanted=wants_probe)

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        if epoch == 0 and self.settings.dat.beta is None:
            self.noise.fit_posterior(self.training_labels, self.classes, self.settings, self.services)
        main = self.main_stream(self.ids)
        if not self.has_clean:
            return self._resting_streams(epoch, main) if self.is_strict else [main]
        return [main, self.second_stream(self.clean_ids, main, clean_ratio(self.settings, self.clean_weight))]

    def _resting_streams(self, epoch: int, main: Stream) -> list[Stream]:
        """Section 3.4: a part of the data stands in for the clean set, without its labels. It rotates each epoch."""
        second = self.second_stream(self.ids, main)
        resting = max(1, len(self.ids) * second.batch_size // (main.batch_size + second.batch_size))
        ids = np.roll(shuffled(self.ids, self.settings.seed, "rotation"), -epoch * resting)
        return [self.main_stream(ids[resting:]), replace(second, ids=ids[:resting], draws=None)]

    def start_step(self, progress: float) -> None:
        """Set beta. Unless the user fixed it, it follows the estimated noise rate and what is memorised."""
        own = self.settings.dat
        risen = min(progress / own.beta_ramp, 1) if own.beta_ramp else 1
        if own.beta is not None:
            self.module.beta.fill_(own.beta * risen)
            return
        self.probe.start_step(progress)
        self.noise.start_step(progress, self.probe)
        rate = self.noise.value()
        # It is 0 on clean labels and 1 at 50% noise. Beyond that it falls, so as not to drown the few right labels.
        calm = 4 * rate * (1 - rate)
        if self.probe.is_used:
            strength = _GAIN * (self.probe.memorised() - ONSET)
        else:
            strength = risen * (1 + _GAIN * self.noise.memorised())
        self.module.beta.copy_((calm * strength).clamp(0, _HIGHEST_BETA))

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        if self.settings.dat.beta is None:
            n = batch.rows[0]
            logits = outputs[0][:n]
            labels = self.labels[batch.ids[:n]]
            self.noise.observe(logits, labels, batch.weights[:n])
            self.probe.observe(logits, labels, batch.ids[:n], batch.weights[:n])
        return outputs

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits, rival, first, second = outputs
        labels = self.labels[batch.ids]
        n = batch.rows[0]
        noisy_weights = self.probe.weights(batch)[:n]
        clean_weights = self.clean_weight * batch.weights[n:]
        matched_weights = clean_weights if self.is_strict else torch.cat([batch.weights[:n], clean_weights])
        terms = {
            "noisy_ce": cross_entropy(logits[:n], labels[:n], noisy_weights),
            "rival_ce": cross_entropy(rival, labels[:n], noisy_weights),
            "discrepancy": self._discrepancy(first, second, matched_weights),
        }
        if self.has_clean:
            terms["clean_ce"] = cross_entropy(logits[n:], labels[n:], clean_weights)
        logged = {"beta": self.module.beta}
        if self.settings.dat.beta is None:
            logged["noise_rate"] = self.noise.value()
        if self.probe.is_used:
            logged["memorised"] = self.probe.memorised()
        share = batch.weights[:n].sum()
        loss = torch.stack(list(terms.values())).sum()
        return {"loss": loss, **terms, **{name: value * share for name, value in logged.items()}}

    def _discrepancy(self, first: torch.Tensor, second: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        own = self.settings.dat
        discrepancy = discrepancy_loss(first, second, self.settings.kernels, weights=weights)
        if (own.jsd, own.entropy) == (1, 1):
            return discrepancy
        # The fused loss is JSD + entropies. Take the two apart to weight them.
        entropies = ((entropy(first) + entropy(second)) * weights).sum()
        return own.jsd * (discrepancy - entropies) + own.entropy * entropies
