"""The pass of validation, `eval`, `predict` and feature extraction: a snapshot of a timm model, made to run fast."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from fastnoisy.models.inference.checking import Network, passes_check
from fastnoisy.models.inference.layers import Backend, backends_for
from fastnoisy.models.inference.replay import Replayed
from fastnoisy.models.inference.resnet import FoldedResNet
from fastnoisy.models.inference.streams import InStreams
from fastnoisy.models.inference.vit import FoldedViT


class InferencePass:
    """Maps normalised images to fp32 features, with the weights that `net` had when the pass was made.

    It uses the fastest form that agrees with timm's plain pass on the first batch. Under ZeRO-3 no rank holds the
    weights, so there it is the plain pass of the live model, and all ranks call it together.
    """

    def __init__(self, net: nn.Module, dtype: torch.dtype) -> None:
        self._net = net
        self._dtype = dtype
        self._partitioned = any(hasattr(parameter, "ds_id") for parameter in net.parameters())
        tensors = [] if self._partitioned else [*net.named_parameters(), *net.named_buffers()]
        self._weights = {name: tensor.detach().clone() for name, tensor in tensors}
        self._has_chosen = False
        self._folded: Network | None = None
        self.backend: Backend | None = None
        """What runs the folded model, from the first batch on. None means timm's plain pass."""

    @torch.no_grad()
    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        images = images.to(self._dtype, memory_format=torch.channels_last)
        with torch.autocast(images.device.type, enabled=False):
            if not self._has_chosen:
                self._folded = self._fold(images)
                self._has_chosen = True
            return (self._folded or self._plain)(images)

    def _plain(self, images: torch.Tensor) -> torch.Tensor:
        autocast = torch.autocast(images.device.type, torch.bfloat16, self._dtype == torch.bfloat16)
        with _evaluating(self._net), autocast:
            return functional_call(self._net, self._weights, (images,)).float()

    def _fold(self, images: torch.Tensor) -> Network | None:
        form = next((form for form in (FoldedResNet, FoldedViT) if form.fits(self._net)), None)
        if form is None or self._partitioned:
            return None
        # A GPU picks its kernels by the batch size. A CPU takes long over each image.
        sample = images if images.is_cuda else images[:1]
        expected = self._plain(sample)
        if not expected.isfinite().all():  # a fused ReLU may turn a diverged model's NaN into 0
            return None
        for backend in backends_for(images.device, self._dtype):
            folded = form(self._net, self._weights, self._dtype, backend)
            if passes_check(f"The fast pass ({backend})", folded, sample, expected):
                self.backend = backend
                self._weights = {}
                return Replayed(folded) if images.is_cuda else InStreams(folded)
        return None


@contextmanager
def _evaluating(net: Any) -> Iterator[None]:
    modes = {module: module.training for module in net.modules()}
    try:
        net.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
