"""Estimating the share of wrong labels while training, from the network's most confident predictions."""

import torch
from torch import nn

from fastnoisy.distributed.world import World

_SUREST = 0.25
"""The most confident share of each batch. A smaller one is more often right, but leaves fewer samples to count."""
_MEMORY = 0.05
"""The time constant of the moving average, as a share of the run. It soon forgets the untrained network."""
_UNTIL = 0.4
"""The estimate is frozen after this share of the run, because a memorising network agrees with wrong labels too."""


class NoiseRate(nn.Module):
    """Confident predictions are nearly always right, so the labels' disagreement with them is the noise rate."""

    counts: torch.Tensor
    clock: torch.Tensor

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self._is_live = torch.ones(2, 1, device=world.device)
        """1 for each row of `counts` that is still updated, and 0 for a frozen one."""
        # Row 0 counts the confident predictions, and row 1 all. The columns are (disagreements, samples).
        self.register_buffer("counts", torch.zeros(2, 2, device=world.device))
        self.register_buffer("clock", torch.zeros((), device=world.device))

    def start_step(self, progress: float) -> None:
        rests = progress > _UNTIL
        self._is_live[0].fill_(not rests)
        self.counts[int(rests) :] *= ((self.clock - progress) / _MEMORY).exp()
        self.clock.fill_(progress)

    def observe(self, logits: torch.Tensor, given: torch.Tensor, weights: torch.Tensor) -> None:
        confidence, predicted = logits.detach().log_softmax(1).max(1)
        doubt, disagrees, is_real = self.world.gather(torch.stack([-confidence, predicted != given, weights > 0], 1)).T
        groups = torch.stack([smallest(doubt, is_real > 0, _SUREST), is_real])
        self.counts.addcmul_(torch.stack([(groups * disagrees).sum(1), groups.sum(1)], 1), self._is_live)

    def value(self) -> torch.Tensor:
        return self.counts[0, 0] / self.counts[0, 1].clamp(min=1e-6)

    def memorised(self) -> torch.Tensor:
        """Return a lower bound on the share of wrong labels that the network has memorised.

        A network that has memorised none disagrees with every wrong label. Any less disagreement is memorisation.
        """
        rate = self.value()
        disagreement = self.counts[1, 0] / self.counts[1, 1].clamp(min=1e-6)
        # The floor on the divisor keeps nearly clean data from turning sampling noise into a large share.
        return ((rate - disagreement) / rate.clamp(min=0.1)).clamp(min=0)


def smallest(values: torch.Tensor, is_real: torch.Tensor, share: float | torch.Tensor) -> torch.Tensor:
    """Return a mask of the smallest `share` of the values, and of at least one. Padding is not `is_real`."""
    places = torch.where(is_real, values, torch.inf).argsort(stable=True).argsort()
    return is_real & (places < (share * is_real.sum()).round().clamp(min=1))
