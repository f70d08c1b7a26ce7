"""A plain ResNet with each BatchNorm folded into the convolution before it."""

from dataclasses import dataclass
from typing import Any

import torch
from timm.models.resnet import Bottleneck
from torch import nn

from fastnoisy.models.inference.layers import Backend, Convolution, Weights
from fastnoisy.models.resnet import blocks_of, can_fuse

_INTEGERS = {torch.bfloat16: torch.int16, torch.float32: torch.int32}


@dataclass(frozen=True)
class _Block:
    inner: list[Convolution]
    last: Convolution
    downsample: Convolution | None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        for convolution in self.inner:
            x = convolution(x, "relu")
        return self.last(x, "relu", shortcut)


class FoldedResNet:
    @staticmethod
    def fits(net: Any) -> bool:
        if not can_fuse(net) or net.global_pool.pool_type != "avg":
            return False
        return all(block.downsample is None or len(block.downsample) == 2 for block in blocks_of(net))

    def __init__(self, net: Any, tensors: dict[str, torch.Tensor], dtype: torch.dtype, backend: Backend) -> None:
        weights = Weights(net, tensors)

        def fold(convolution: nn.Module, norm: Any) -> Convolution:
            weight, bias = weights.affine(convolution)
            gain, shift = weights.affine(norm)
            gain = gain * (weights.get(norm, "running_var") + norm.eps).rsqrt()
            bias = shift + gain * (bias - weights.get(norm, "running_mean"))
            return Convolution(weight * gain[:, None, None, None], bias.to(dtype), backend, convolution)

        self.stem = fold(net.conv1, net.bn1)
        self.blocks = []
        for block in blocks_of(net):
            chain = [fold(block.conv1, block.bn1), fold(block.conv2, block.bn2)]
            if isinstance(block, Bottleneck):
                chain.append(fold(block.conv3, block.bn3))
            downsample = None if block.downsample is None else fold(*block.downsample)
            self.blocks.append(_Block(chain[:-1], chain[-1], downsample))

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        x = max_pool(self.stem(images, "relu"))
        for block in self.blocks:
            x = block(x)
        return x.mean((2, 3), dtype=torch.float32)


def max_pool(x: torch.Tensor) -> torch.Tensor:
    """Return the stem's 3x3 pool with stride 2, of values that are not negative."""
    if x.is_cuda or x.shape[2] % 2 or x.shape[3] % 2:
        return nn.functional.max_pool2d(x, 3, 2, 1)
    # Such floats are ordered as their bits are. This is four times as fast as the CPU's pool, which also finds indices.
    bits = x.view(_INTEGERS[x.dtype])
    for _ in range(2):
        pooled = torch.maximum(bits[:, :, 0::2], bits[:, :, 1::2])
        pooled[:, :, 1:].clamp_(min=bits[:, :, 1:-1:2])
        bits = pooled.transpose(2, 3)
    return bits.view(x.dtype)
