"""What all decoders share. A decoder turns bytes, windows and flips into pixels, and decides nothing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch

from fastnoisy.loading.order import Plan
from fastnoisy.shards.dataset import Dataset


class Pixels:
    """The form in which a network wants its images: `uint8 * scale + shift`, of a dtype, on a device."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.scale = (1 / (255 * torch.tensor(std))).to(device)
        self.shift = (-torch.tensor(mean) / torch.tensor(std)).to(device)

    def normalise(self, images: torch.Tensor) -> torch.Tensor:
        """Turn uint8 (batch, height, width, 3) into a channels_last batch. Images cross to the device as uint8."""
        images = images.to(self.device, non_blocking=True)
        # Whole lines, because a broadcast along an axis of 3 is not vectorised.
        lines, width = images.flatten(2), images.shape[2]
        out = torch.empty_like(lines, dtype=self.dtype)
        torch.addcmul(self.shift.repeat(width), lines, self.scale.repeat(width), out=out)
        return out.view(images.shape).permute(0, 3, 1, 2)


class Decoder(ABC):
    name: ClassVar[str]

    def __init__(self, dataset: Dataset, pixels: Pixels, workers: int) -> None:
        self.dataset, self.pixels, self.workers = dataset, pixels, workers

    @abstractmethod
    def decode(self, plan: Plan) -> torch.Tensor:
        """Return the plan's images in the form of `self.pixels`, in memory of their own."""
