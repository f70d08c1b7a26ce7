"""A frozen teacher's stored features: evidence for the label posterior, and a second target for the student."""

from functools import cached_property

import numpy as np
import torch
from torch.nn import functional as F

from fastnoisy.features import Encoder, Features
from fastnoisy.methods.base import Services
from fastnoisy.randomness import Shuffled

TARGET_WIDTH = 512
"""Any teacher's features are rotated into this many, so that a student can be built without its teacher."""
_SAMPLES_FOR_MEAN = 8192
_RIDGE = 0.1
"""Of the student's mean feature variance. There may be fewer samples than features."""


class Teacher:
    def __init__(self, encoder: Encoder, ids: np.ndarray, services: Services) -> None:
        self._encoder = encoder
        self._ids = ids
        self._services = services

    @cached_property
    def features(self) -> Features:
        """Fetched on first use, so that a finished run does not compute them. All ranks must ask together."""
        return self._services.stored_features(self._encoder, self._ids)

    @cached_property
    def _centre(self) -> torch.Tensor:
        drawn = Shuffled(self._ids, "teacher").take(np.arange(min(_SAMPLES_FOR_MEAN, len(self._ids))))
        return self.features.tensor(drawn).float().mean(0)

    @cached_property
    def _rotation(self) -> torch.Tensor:
        """It keeps the angles between features: exactly for a narrower teacher, and nearly for a wider one."""
        matrix = torch.empty(self.features.width, TARGET_WIDTH)
        return torch.nn.init.orthogonal_(matrix, generator=torch.Generator().manual_seed(0)).to(self._services.device)

    def targets(self, ids: np.ndarray) -> torch.Tensor:
        """Return the direction in which each sample's features differ from the mean."""
        return F.normalize((self.features.tensor(ids).float() - self._centre) @ self._rotation)

    def fit_projection(self, ids: np.ndarray, student: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weight and bias that best map the student's features of `ids` to their targets."""
        centre = student.mean(0)
        centred = student - centre
        covariance = centred.T @ centred / len(ids)
        covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + torch.finfo(torch.float32).eps)
        weight = torch.linalg.solve(covariance, centred.T @ self.targets(ids) / len(ids)).T
        return weight, -weight @ centre
