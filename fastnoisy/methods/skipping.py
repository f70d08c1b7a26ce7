"""Spending steps where they teach, as InfoBatch does (Qin et al., ICLR 2024).

A sample whose loss is below the mean sits an epoch out with some probability. Those of its kind that stay weigh more,
so the expected gradient does not change.
"""

import numpy as np
import torch
from torch import nn

from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch
from fastnoisy.methods.sample_table import SampleTable
from fastnoisy.randomness import uniform
from fastnoisy.storage.arrays import filtered


class Skipping(nn.Module):
    weights: torch.Tensor
    """Each sample's weight in the present epoch. It is 0 for one that sits out."""

    def __init__(self, samples: int, probability: float, world: World) -> None:
        super().__init__()
        self._probability = probability
        self.losses = SampleTable(samples, 1, world)
        self.register_buffer("weights", torch.ones(samples, device=world.device))

    def observe(self, batch: Batch, losses: torch.Tensor) -> None:
        self.losses.write(batch, losses[:, None])

    def draw(self, ids: np.ndarray, *key: int | str) -> None:
        """Choose which of `ids` sit the next epoch out."""
        places = torch.from_numpy(ids).to(self.weights.device)
        losses = self.losses.read(places)[:, 0]
        stays = torch.from_numpy(uniform(ids, *key, "skip") >= self._probability).to(losses.device)
        self.reset()
        self.weights[places] = torch.where(losses < losses.mean(), stays / (1 - self._probability), 1.0)

    def staying(self, ids: np.ndarray) -> np.ndarray:
        """Return those of the sorted ids that take part in this epoch."""
        stays = (self.weights > 0).cpu().numpy()
        return filtered(ids, lambda some: stays[some])

    def reset(self) -> None:
        self.weights.fill_(1)
