"""Which timm ResNets have a faster training pass, and that pass for a CPU. The GPU's is in fused_resnet.py."""

from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn

from fastnoisy.kernels.resnet.folding import folded_batch_norm
from fastnoisy.models.small_maps import convolve, normalise

_PLAIN_PARTS = (nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity, BasicBlock, Bottleneck)


def blocks_of(model: Any) -> list[Any]:
    return [*model.layer1, *model.layer2, *model.layer3, *model.layer4]


def can_fuse(model: nn.Module) -> bool:
    """Say whether this is a ResNet, ResNeXt or wide ResNet with the classic stem and nothing but plain blocks."""
    if type(model) is not ResNet or type(model.conv1) is not nn.Conv2d or type(model.maxpool) is not nn.MaxPool2d:
        return False
    parts = [part for top in (model.bn1, model.act1, *blocks_of(model)) for part in top.modules()]
    return all(type(part) in _PLAIN_PARTS and getattr(part, "num_features", 16) % 16 == 0 for part in parts)


def folded_features(model: Any, images: torch.Tensor) -> torch.Tensor:
    """Return `model.forward_features(images)` in training mode, with the wide BatchNorms folded and padding skipped."""
    x = model.act1(model.maxpool(model.bn1(model.conv1(images))))  # ReLU commutes with the pool, which leaves it less
    for block in blocks_of(model):
        if isinstance(block, BasicBlock):
            x = _basic_block(block, x)
            continue
        shortcut = x if block.downsample is None else _widen(x, *block.downsample)
        x = block.act2(_layer(block.act1(block.bn1(block.conv1(x))), block.conv2, block.bn2))
        x = block.act3(_widen(x, block.conv3, block.bn3).add_(shortcut))
    return x


def _basic_block(block: Any, x: torch.Tensor) -> torch.Tensor:
    shortcut = x if block.downsample is None else _layer(x, *block.downsample)
    x = block.act1(_layer(x, block.conv1, block.bn1))
    return block.act2(_layer(x, block.conv2, block.bn2) + shortcut)


def _layer(x: torch.Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> torch.Tensor:
    return normalise(convolve(x, conv), norm)


def _widen(x: torch.Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> torch.Tensor:
    # The covariance costs the square of the channels, so it is as fast as BatchNorm only with few, and many pixels.
    channels = x.shape[1]
    pixels = x[:, 0].numel() // conv.stride[0] ** 2
    return folded_batch_norm(x, conv, norm) if channels <= 128 and pixels >= 8 * channels else norm(conv(x))
