"""Temperature scaling (Guo et al., ICML 2017), fitted while the batches go by, so that no logits are kept."""

import math

import numpy as np
import torch

from fastnoisy.distributed.world import World

FEWEST_SAMPLES = 20
"""With fewer, one mistake more or less would decide the temperature."""
_TEMPERATURES = np.geomspace(4, 0.25, 33)
"""Neighbours are 9% apart, which puts the interpolated optimum within about 0.1% of the true one."""


class TemperatureFit:
    """The negative log-likelihood is convex in 1 / temperature. Its slope is summed on a grid, to find the zero."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._slopes = torch.zeros(len(_TEMPERATURES), dtype=torch.float64, device=world.device)

    def add(self, logits: torch.Tensor, truth: torch.Tensor, weights: torch.Tensor) -> None:
        gaps = logits - logits.gather(1, truth[:, None])
        slopes = [((gaps / temperature).softmax(1) * gaps).sum(1) for temperature in _TEMPERATURES.tolist()]
        self._slopes += (torch.stack(slopes).double() * weights).sum(1)

    def result(self) -> float:
        """Return the best temperature for all ranks' samples. Every rank must call this."""
        slopes = self._world.sum(self._slopes.clone()).cpu().numpy()
        if not (np.isfinite(slopes).all() and slopes.any()):
            return 1.0  # the logits are all equal, or broken
        rising = np.maximum.accumulate(slopes)  # as they are, but for rounding
        best = math.exp(np.interp(0, rising, np.log(_TEMPERATURES)))
        return float(np.clip(best, _TEMPERATURES.min(), _TEMPERATURES.max()))
