"""What all decoders share. A decoder turns bytes, windows and flips into pixels, and decides nothing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from fastnoisy.loading.images import Images
from fastnoisy.loading.order import Plan

_CACHED_ELEMENTS = 150_000


class Pixels:
    """The form in which a network wants its images: `uint8 * scale + shift`, of a dtype, on a device."""

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        dtype: torch.dtype,
        device: torch.device,
        *,
        enlarges_bicubic: bool = False,
    ) -> None:
        self.enlarges_bicubic = enlarges_bicubic
        self.dtype = dtype
        self.device = device
        self.scale = (1 / (255 * torch.tensor(std))).to(device)
        self.shift = (-torch.tensor(mean) / torch.tensor(std)).to(device)

    def normalise(self, images: torch.Tensor) -> torch.Tensor:
        """Turn uint8 (batch, height, width, 3) into a channels_last batch. Images cross to the device as uint8."""
        images = images.to(self.device, non_blocking=True)
        # Whole lines, because a broadcast along an axis of 3 is not vectorised.
        width = images.shape[2]
        lines = images.view(-1, 3 * width)
        scale = self.scale.repeat(width)
        shift = self.shift.repeat(width)
        out = torch.empty_like(lines, dtype=self.dtype)
        if lines.is_cuda:
            torch.addcmul(shift, lines, scale, out=out)
        else:  # the CPU converts dtypes through temporaries, so keep them in the cache
            count = max(_CACHED_ELEMENTS // lines.shape[1], 1)
            for source, target in zip(lines.split(count), out.split(count), strict=True):
                values = source.float()
                target.copy_(torch.addcmul(shift, values, scale, out=values))
        return out.view(images.shape).permute(0, 3, 1, 2)


class Decoder(ABC):
    name: str

    def __init__(self, dataset: Images, pixels: Pixels, workers: int) -> None:
        self.dataset = dataset
        self.pixels = pixels
        self.workers = workers

    def reset(self) -> None:  # noqa: B027
        """Let go of whatever a failed batch may have left broken."""

    @abstractmethod
    def decode(self, plan: Plan) -> torch.Tensor:
        """Return the plan's images in the form of `self.pixels`, in memory of their own."""


class WholeImageDecoder(Decoder):
    """A decoder that can also hand out images uncropped, which is what the cache holds."""

    @abstractmethod
    def whole_images(self, ids: list[int]) -> list[torch.Tensor]:
        """Return uint8 tensors of shape (3, height, width), on any device. The next call may overwrite them."""
