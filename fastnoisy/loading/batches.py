"""What a method asks the loader for, and what it gets."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Stream:
    """Samples that each step draws from. The first stream is the main one: an epoch visits each of its ids once."""

    ids: np.ndarray
    batch_size: int
    """Over all ranks."""
    draws: int | None = None
    """Samples in an epoch, if not one visit of each. The ids are shuffled again each time they run out."""


@dataclass(frozen=True)
class Batch:
    """A rank's part of a step: the rows of the first stream, then those of the next.

    Its shape is the same in every step. Rows that only fill it up hold real images, and have weight 0.
    """

    images: torch.Tensor
    """Normalised, and channels_last."""
    ids: torch.Tensor
    weights: torch.Tensor
    """Weighted sums, averaged over the ranks, are means over each stream's global batch."""
    rows: tuple[int, ...]
    """How many belong to each stream."""
    targets: torch.Tensor | None = None
    """A row for each image, if the method's `before` sets them."""
    host_ids: np.ndarray | None = None
    """The ids again, for `before` to read without waiting for the device."""


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy a batch's worth of values. From pinned memory, the copy does not wait for the steps in a GPU's queue."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
