"""Measuring how much a network memorises, so that a method holds it back only when there is cause.

Every remedy for wrong labels trusts the network's own predictions. While the network still underfits, those are poor,
and the remedy costs several points. So a few samples, the probe, pass through the network with weight 0. It has
memorised labels as far as it agrees with the other samples' labels more often than with the probe's.
"""

import numpy as np
import torch
from torch import nn

from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch
from fastnoisy.methods.base import GivenLabelMethod, Services, Tensors
from fastnoisy.settings import Settings
from fastnoisy.shards import sides
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

ONSET = 0.08
"""A smaller memorised share may be chance: for a probe of 250 samples, its standard error is about 0.05."""
_FULL = 0.13
"""The memorised share from which a baseline acts in full."""
_SHARE = 0.05
"""Of the labels. Going without them costs under half a point."""
_FEWEST = 100
"""A smaller probe measures too roughly. Data so small is memorised soon, so the methods then act from the start."""
_MOST = 5000
"""The standard error is then under a point."""
_IDS_AT_A_TIME = 2**20

_IGNORED = 0
_TRAINED = 1
_PROBE = 2


class Probe(nn.Module):
    """Assign it to an attribute of `Method.state`. If it is not `is_used`, it changes no weight of a batch."""

    counts: torch.Tensor
    clock: torch.Tensor

    def __init__(self, labels: Labels, settings: Settings, world: World, *, is_wanted: bool = True) -> None:
        super().__init__()
        self.world = world
        self.epochs = settings.epochs
        # A run of a released format has already trained on every label.
        roles = _draw_roles(labels, settings.seed) if is_wanted and not labels.holds_out_by_id else None
        self.is_used = roles is not None
        self.roles = torch.zeros(0) if roles is None else torch.from_numpy(roles).to(world.device)
        # Row 0 counts the trained samples, and row 1 the probe. The columns are (agreements, samples).
        self.register_buffer("counts", torch.zeros(2, 2, device=world.device))
        self.register_buffer("clock", torch.zeros((), device=world.device))

    def start_step(self, progress: float) -> None:
        """Let the counts fade with a time constant of one epoch, in which the whole probe comes by."""
        if self.is_used:
            epochs = progress * self.epochs
            self.counts *= (self.clock - epochs).exp()
            self.clock.fill_(epochs)

    def observe(self, logits: torch.Tensor, labels: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        if self.is_used:
            roles = self.roles[ids]
            groups = (torch.stack([roles == _TRAINED, roles == _PROBE]) & (weights > 0)).float()
            agrees = logits.argmax(1) == labels
            self.counts += self.world.sum(torch.stack([(groups * agrees).sum(1), groups.sum(1)], 1))

    def weights(self, batch: Batch) -> torch.Tensor:
        """Return the batch's weights, with 0 for the probe."""
        return batch.weights * (self.roles[batch.ids] != _PROBE) if self.is_used else batch.weights

    def memorised(self) -> torch.Tensor:
        """Of the labels that the network could not predict unseen, return the share that it repeats all the same."""
        trained, unseen = self.counts[:, 0] / self.counts[:, 1].clamp(min=1e-6)
        # The floor on the divisor keeps nearly clean data from turning sampling noise into a large share.
        share = ((trained - unseen) / (1 - unseen).clamp(min=0.2)).clamp(min=0)
        return share * (self.clock > 1)  # in the first epoch, no sample has been seen before

    def need(self) -> torch.Tensor:
        """Return how much of its remedy a baseline should apply, from 0 to 1. With no probe, that is all of it."""
        if not self.is_used:
            return torch.ones_like(self.clock)
        return ((self.memorised() - ONSET) / (_FULL - ONSET)).clamp(0, 1)


class WaitingMethod(GivenLabelMethod):
    """A baseline that waits for memorising. Its loss must weigh the rows by `self.probe.weights(batch)`."""

    def waits(self) -> bool:
        return True

    def prepare(self, labels: Labels, services: Services) -> None:
        super().prepare(labels, services)
        self.probe = self.state.probe = Probe(labels, self.settings, services.cluster, is_wanted=self.waits())

    def start_step(self, progress: float) -> None:
        self.probe.start_step(progress)

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        self.probe.observe(outputs[0], self.given[batch.ids], batch.ids, batch.weights)
        return outputs


def _draw_roles(labels: Labels, seed: int) -> np.ndarray | None:
    """Return each id's role, or None if there can be no probe. Only labels that nobody has checked are compared."""
    is_candidate = (labels.given != ABSENT) & (labels.verified == ABSENT) & ~labels.reviewed
    candidates = np.count_nonzero(is_candidate)
    wanted = min(_SHARE * candidates, _MOST)
    if wanted < _FEWEST:
        return None
    groups = labels.groups
    roles = np.where(is_candidate, np.int8(_TRAINED), np.int8(_IGNORED))
    for start in range(0, len(roles), _IDS_AT_A_TIME):
        block = slice(start, start + _IDS_AT_A_TIME)
        is_drawn = sides.lots(groups[block], seed, "probe") < wanted / candidates
        roles[block][is_drawn & is_candidate[block]] = _PROBE
    # With a few large groups, the draw may take far too few samples or far too many.
    return roles if wanted / 2 <= np.count_nonzero(roles == _PROBE) <= 2 * wanted else None
