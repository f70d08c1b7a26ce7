"""Estimating the share of wrong labels: from the label posterior, and from the network's most confident predictions.

The posterior needs features that have never been trained on the labels, so only a pretrained backbone has one.
"""

import numpy as np
import torch
from torch import nn

from fastnoisy.distributed.world import World
from fastnoisy.methods.base import Services
from fastnoisy.methods.probe import ONSET, Probe
from fastnoisy.posterior import Samples, choose_fitted, fit_label_model
from fastnoisy.settings import Settings
from fastnoisy.shards.labels import Labels

_SUREST = 0.25
"""The most confident share of each batch. A smaller one is more often right, but leaves fewer samples to count."""
_MEMORY = 0.05
"""The time constant of the moving average, as a share of the run. It soon forgets the untrained network."""
_UNTIL = 0.4
"""With no probe, a network is taken to memorise after this share of the run."""
_FEWEST_FOR_POSTERIOR = 20
"""Samples for each class. With fewer, the posterior's heads are too unsure to doubt a label."""
_NOT_FITTED = -1.0


class NoiseRate(nn.Module):
    """Confident predictions are nearly always right, so the labels' disagreement with them is the noise rate."""

    counts: torch.Tensor
    clock: torch.Tensor
    from_posterior: torch.Tensor

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self._is_live = torch.ones(2, 1, device=world.device)
        """1 for each row of `counts` that is still updated, and 0 for a frozen one."""
        # Row 0 counts the confident predictions, and row 1 all. The columns are (disagreements, samples).
        self.register_buffer("counts", torch.zeros(2, 2, device=world.device))
        self.register_buffer("clock", torch.zeros((), device=world.device))
        self.register_buffer("from_posterior", torch.tensor(_NOT_FITTED, device=world.device))

    def fit_posterior(self, labels: Labels, classes: int, settings: Settings, services: Services) -> None:
        """Call it before the first step. Weights from --init may have memorised these very labels, and are not used."""
        if self.from_posterior != _NOT_FITTED or not settings.pretrained or settings.init is not None:
            return
        ids = labels.with_any()
        if len(ids) >= _FEWEST_FOR_POSTERIOR * classes:
            ids = choose_fitted(ids, labels, classes, settings.seed)
            self.from_posterior.copy_(posterior_rate(services.features(ids), ids, labels, classes))
            self.world.average([self.from_posterior])  # a GPU's sums differ in their last bits

    def start_step(self, progress: float, probe: Probe | None = None) -> None:
        """The estimate rests while the network memorises, since that agrees with wrong labels too."""
        if probe is not None and probe.is_used:
            self._is_live[0].copy_(probe.memorised() < ONSET)
        else:
            self._is_live[0].fill_(progress <= _UNTIL)
        self.counts *= (self._is_live * (self.clock - progress) / _MEMORY).exp()
        self.clock.fill_(progress)

    def observe(self, logits: torch.Tensor, given: torch.Tensor, weights: torch.Tensor) -> None:
        confidence, predicted = logits.detach().log_softmax(1).max(1)
        doubt, disagrees, is_real = self.world.gather(torch.stack([-confidence, predicted != given, weights > 0], 1)).T
        groups = torch.stack([smallest(doubt, is_real > 0, _SUREST), is_real])
        self.counts.addcmul_(torch.stack([(groups * disagrees).sum(1), groups.sum(1)], 1), self._is_live)

    def value(self) -> torch.Tensor:
        """Return the larger estimate. Weak features make the posterior's too low, and memorising the other."""
        return torch.maximum(self.from_posterior, self.counts[0, 0] / self.counts[0, 1].clamp(min=1e-6))

    def memorised(self) -> torch.Tensor:
        """Return a lower bound on the share of wrong labels that the network has memorised.

        A network that has memorised none disagrees with every wrong label. Any less disagreement is memorisation.
        """
        rate = self.value()
        disagreement = self.counts[1, 0] / self.counts[1, 1].clamp(min=1e-6)
        # The floor on the divisor keeps nearly clean data from turning sampling noise into a large share.
        return ((rate - disagreement) / rate.clamp(min=0.1)).clamp(min=0)


def posterior_rate(features: torch.Tensor, ids: np.ndarray, labels: Labels, classes: int) -> torch.Tensor:
    """Return the expected share of wrong labels among the best ones of `ids`, all of which must have a label."""
    samples = Samples.of(features, ids, labels)
    return (1 - fit_label_model(samples, classes).fitted.of(samples.best()).mean()).clamp(0, 1)


def smallest(values: torch.Tensor, is_real: torch.Tensor, share: float | torch.Tensor) -> torch.Tensor:
    """Return a mask of the smallest `share` of the values, and of at least one. Padding is not `is_real`."""
    places = torch.where(is_real, values, torch.inf).argsort(stable=True).argsort()
    return is_real & (places < (share * is_real.sum()).round().clamp(min=1))
