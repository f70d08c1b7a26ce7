"""Dimensionality-driven learning (Ma et al., ICML 2018).

The features' local intrinsic dimensionality (LID) falls while a network learns, and rises once it memorises. At that
turning point the weights are rolled back by an epoch, and the target becomes alpha y + (1 - alpha) argmax p.
"""

import math

import numpy as np
import torch
from torch import nn

from fastnoisy.loading.batches import Batch
from fastnoisy.methods.base import Services, Tensors, cross_entropy
from fastnoisy.methods.probe import WaitingMethod
from fastnoisy.randomness import hash_ids, shuffled
from fastnoisy.shards.labels import Labels

_BATCHES, _BATCH_SIZE, _NEIGHBOURS = 10, 128, 20
"""The paper's estimate of LID: the mean over 10 batches of 128, each sample with its 20 nearest neighbours."""
_WAIT = 1 / 3
"""The authors look for no turning point in this share of the run, in which LID is unsteady."""


class D2L(WaitingMethod):
    replayable = True

    def prepare(self, labels: Labels, services: Services) -> None:
        super().prepare(labels, services)
        # Epochs of LID to compare with. A standard deviation needs two, and a short run cannot wait for five.
        self.window = min(max(self.settings.epochs // 6, 2), 5)
        self.lids = self.remember("lids", torch.zeros(self.settings.epochs))
        self.state.register_load_state_dict_pre_hook(_lengthen)
        self.alpha = self.remember("alpha", torch.ones((), device=services.device))

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits = outputs[0]
        weights = self.probe.weights(batch)
        given, own = (cross_entropy(logits, labels, weights) for labels in (self.given[batch.ids], logits.argmax(1)))
        # A turn may come by chance, so the predictions count only while the network memorises.
        own_share = (1 - self.alpha) * self.probe.need()
        return {"loss": (1 - own_share) * given + own_share * own, "alpha": (1 - own_share) * batch.weights.sum()}

    def end_epoch(self, epoch: int, services: Services) -> None:
        # On small data, use about an eighth of the samples, so that this pass stays cheap beside the epoch.
        count = min(_BATCHES * _BATCH_SIZE, max(len(self.ids) // 8, _BATCH_SIZE))
        ids = np.sort(shuffled(self.ids, self.settings.seed, epoch, "lid")[:count])
        features = services.features(ids)[np.argsort(hash_ids(ids, "batches"))]
        batches = features.tensor_split(max(len(ids) // _BATCH_SIZE, 1))
        self.lids[epoch] = lid = float(torch.cat([local_dimensions(batch) for batch in batches]).mean())
        recent = self.lids[max(epoch - self.window, 0) : epoch]
        has_turned = bool(self.alpha < 1)
        # The paper's turning point: LID is two standard deviations above its recent mean.
        if not has_turned and self._may_turn(epoch) and lid > recent.mean() + 2 * recent.std():
            services.restore("previous")
            has_turned = True
        if has_turned:
            lowest = max(float(self.lids[:epoch].min()), 1e-6)
            self.alpha.fill_(math.exp(-(epoch + 1) / self.settings.epochs * lid / lowest))
        else:
            services.keep("previous")

    def _may_turn(self, epoch: int) -> bool:
        """LID also rises by chance. So a probe must show memorising, and without one the authors' wait applies."""
        has_waited = bool(self.probe.need() > 0) if self.probe.is_used else epoch >= _WAIT * self.settings.epochs
        return has_waited and epoch >= self.window


def _lengthen(state: nn.Module, saved: dict[str, torch.Tensor], *_: object) -> None:
    """A finished run that is given more epochs has saved fewer LIDs than it now has room for."""
    if "lids" in saved:
        saved["lids"] = nn.functional.pad(saved["lids"], (0, len(state.get_buffer("lids")) - len(saved["lids"])))


def local_dimensions(features: torch.Tensor) -> torch.Tensor:
    """Return the maximum-likelihood LID of each row among the others: -1 / mean(log(r_i / r_k))."""
    if len(features) < 3:
        return features.new_ones(1)
    distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist").sort(1).values
    # Column 0 is the row itself. The clamps keep LID finite for duplicates, and for equidistant neighbours.
    radii = distances[:, 1 : _NEIGHBOURS + 1].clamp(min=1e-12)
    return -1 / (radii / radii[:, -1:]).log().mean(1).clamp(max=-1e-3)
