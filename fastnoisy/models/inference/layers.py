"""Convolutions and linear layers with fixed weights, which add a shortcut and apply an activation as they write."""

from functools import lru_cache, partial
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional

Backend = Literal["oneDNN", "cuDNN", "PyTorch"]
Activation = Literal["none", "relu", "gelu"]

_CUDNN_CHANNELS = 8
"""cuDNN's fused kernels use tensor cores, which read this many channels at a time."""


def backends_for(device: torch.device, dtype: torch.dtype) -> list[Backend]:
    """Return those that this machine has, the fastest first."""
    if device.type == "cuda":
        return ["cuDNN", "PyTorch"]
    has_onednn = device.type == "cpu" and hasattr(torch.ops.mkldnn, "_convolution_pointwise")
    if has_onednn and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return ["oneDNN", "PyTorch"]
    return ["PyTorch"]


class Weights:
    """Finds the snapshot's tensors by the live model's modules, which give only their structure."""

    def __init__(self, net: nn.Module, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self._prefixes = {module: f"{name}." if name else "" for name, module in net.named_modules()}

    def get(self, module: nn.Module, name: str, default: Any = None) -> Any:
        return self._tensors.get(self._prefixes[module] + name, default)

    def affine(self, module: nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a layer's weight and bias. A missing bias is zeros."""
        weight = self.get(module, "weight")
        return weight, self.get(module, "bias", weight.new_zeros(len(weight)))


class Convolution:
    """Computes in the dtype of its bias. `like` has the padding, stride, dilation and groups, if it is not 1x1."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, backend: Backend, like: Any = None) -> None:
        self.weight = weight.to(bias.dtype, memory_format=torch.channels_last)
        self.bias = bias
        self.backend = backend
        self.padding = list(like.padding) if like else [0, 0]
        self.stride = list(like.stride) if like else [1, 1]
        self.dilation = list(like.dilation) if like else [1, 1]
        self.groups = like.groups if like else 1
        if backend == "oneDNN":
            # Its layout of the weights depends on the input's shape, and a batch is split into parts of two sizes.
            geometry = self.padding, self.stride, self.dilation, self.groups
            self._packed = lru_cache(2)(partial(_pack, self.weight, geometry))

    def __call__(self, x: torch.Tensor, then: Activation = "none", onto: torch.Tensor | None = None) -> torch.Tensor:
        """Return `then(convolution(x) + onto)`. It may overwrite `onto`."""
        if self.backend == "oneDNN":
            return self._onednn(x, then, onto)
        geometry = self.stride, self.padding, self.dilation, self.groups
        if self.backend == "cuDNN" and then == "relu" and self.weight.shape[1] % _CUDNN_CHANNELS == 0:
            if onto is None:
                return torch.cudnn_convolution_relu(x, self.weight, self.bias, *geometry)
            return torch.cudnn_convolution_add_relu(x, self.weight, onto, 1, self.bias, *geometry)
        return _finish(functional.conv2d(x, self.weight, self.bias, *geometry), then, onto)

    def _onednn(self, x: torch.Tensor, then: Activation, onto: torch.Tensor | None) -> torch.Tensor:
        ops = torch.ops.mkldnn
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        arguments = x, self._packed(x.shape), self.bias, *geometry
        if onto is None:
            return ops._convolution_pointwise.default(*arguments, then, [], "none")  # GELU with no approximation
        return ops._convolution_pointwise_.binary(
            onto, *arguments, "add", 1.0, None if then == "none" else then, [], None
        )


class Linear:
    """Maps (rows, inputs) to (rows, outputs), in the dtype of its bias."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, backend: Backend) -> None:
        self.weight = weight.to(bias.dtype)
        self.bias = bias
        # oneDNN's convolution can add in place, and its linear layer cannot.
        self._convolution = Convolution(self.weight[:, :, None, None], bias, backend) if backend == "oneDNN" else None

    def __call__(self, x: torch.Tensor, then: Activation = "none", onto: torch.Tensor | None = None) -> torch.Tensor:
        if self._convolution is None:
            return _finish(functional.linear(x, self.weight, self.bias), then, onto)
        image = self._convolution(_as_image(x), then, None if onto is None else _as_image(onto))
        return image.permute(0, 2, 3, 1).view(len(x), -1)


def _pack(weight: torch.Tensor, geometry: tuple[Any, ...], shape: torch.Size) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, list(shape))


def _as_image(rows: torch.Tensor) -> torch.Tensor:
    return rows.view(1, len(rows), 1, -1).permute(0, 3, 1, 2)


def _finish(x: torch.Tensor, then: Activation, onto: torch.Tensor | None) -> torch.Tensor:
    if onto is not None:
        x += onto
    if then == "gelu":
        return functional.gelu(x)
    return x.relu_() if then == "relu" else x
