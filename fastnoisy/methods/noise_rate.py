"""Estimating the share of wrong labels while training, from the predictions that the network is surest of."""

import torch
from torch import nn

from fastnoisy.distributed.world import World

_SUREST = 0.25
_MEMORY = 0.05
"""The share of the run that the estimate looks back over."""
_UNTIL = 0.4
"""After this share of the run it rests, because a network that has begun to memorise agrees with wrong labels too."""


class NoiseRate(nn.Module):
    """Where a network is surest, it is nearly always right. So the labels that disagree with it there are wrong."""

    counts: torch.Tensor
    clock: torch.Tensor

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self._is_live = torch.ones(2, 1, device=world.device)
        """Which rows of the counts still follow the predictions."""
        # The disagreements and the samples: first among the surest predictions, then among all.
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
        """Return the least share of the wrong labels that the network must have learnt, to agree so often."""
        rate = self.value()
        disagreement = self.counts[1, 0] / self.counts[1, 1].clamp(min=1e-6)
        return ((rate - disagreement) / rate.clamp(min=0.1)).clamp(min=0)


def smallest(values: torch.Tensor, is_real: torch.Tensor, share: float | torch.Tensor) -> torch.Tensor:
    """Return a mask of that share of the real values that is smallest, and of one at least."""
    places = torch.where(is_real, values, torch.inf).argsort(stable=True).argsort()
    return is_real & (places < (share * is_real.sum()).round().clamp(min=1))
