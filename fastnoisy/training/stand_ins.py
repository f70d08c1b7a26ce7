"""Made-up outputs of a network, on which a method's own work takes about as long as on real ones."""

import numpy as np
import torch

from fastnoisy.features import Features
from fastnoisy.randomness import hash_ids, uniform
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

STUDENT_SEPARATION = 0.4
TEACHER_SEPARATION = 0.8
"""The spread of the classes' centres, over that within a class. The teacher is the better, as it usually is."""
_WRONG_SHARE = 0.3
"""Of the given labels, as in web data. A posterior's fit would stop early on clean labels."""
_INFORMATIVE_AXES = 32
_SPREAD_OF_OTHER_AXES = 0.25
"""Real features, too, have most of their variance on a few axes."""
_NOISE_ELEMENTS = 2**21
"""Rows of noise are drawn from a table of this size, 8 MB, which is faster than making each anew."""


class StandIns:
    """A cluster for each class. A sample's row is a function of its id, so all ranks and all calls agree."""

    def __init__(self, labels: Labels, classes: int, width: int, separation: float, device: torch.device) -> None:
        self.width = width
        self._labels = labels
        self._device = device
        generator = torch.Generator().manual_seed(width)
        axes = min(_INFORMATIVE_AXES, width)
        self._centres = separation * torch.randn(classes, axes, generator=generator).to(device)
        self._near = torch.randn(_NOISE_ELEMENTS // _INFORMATIVE_AXES, axes, generator=generator).to(device)
        far = torch.randn(_NOISE_ELEMENTS // width + 1, width, generator=generator)
        self._far = _SPREAD_OF_OTHER_AXES * far.to(device)

    def rows(self, ids: np.ndarray) -> torch.Tensor:
        rows = self._draw(self._far, ids, "far")
        centres = self._centres[torch.from_numpy(self._true_classes(ids)).to(self._device)]
        rows[:, : centres.shape[1]] += centres + self._draw(self._near, ids, "near")
        return rows

    def _true_classes(self, ids: np.ndarray) -> np.ndarray:
        given = self._labels.given[ids]
        verified = self._labels.verified[ids]
        is_right = (given != ABSENT) & (uniform(ids, "is right") >= _WRONG_SHARE)
        guessed = np.where(is_right, given, _below(len(self._centres), ids, "class"))
        return np.where(verified != ABSENT, verified, guessed)

    def _draw(self, table: torch.Tensor, ids: np.ndarray, purpose: str) -> torch.Tensor:
        return table[torch.from_numpy(_below(len(table), ids, purpose, self.width)).to(self._device)]


class StandInFeatures(Features):
    """Like the store's, they are made on the host and then copied to the device."""

    _stand_ins: StandIns

    def __init__(self, ids: np.ndarray, device: torch.device, stand_ins: StandIns) -> None:
        vars(self).update(ids=ids, device=device, _stand_ins=stand_ins)  # the parent is frozen

    @property
    def width(self) -> int:
        return self._stand_ins.width

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self._stand_ins.rows(ids).half().numpy()


def _below(limit: int, ids: np.ndarray, *key: int | str) -> np.ndarray:
    return (hash_ids(ids, *key) % np.uint64(limit)).astype(np.int64)
