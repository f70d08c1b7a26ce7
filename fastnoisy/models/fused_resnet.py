"""The training forward pass of a timm ResNet on the fused kernels. It uses the model's own modules."""

from typing import Any

import torch
from timm.models.resnet import Bottleneck
from torch import nn
from torch.nn import functional as F

from fastnoisy.kernels.resnet.batch_norm import batch_norm
from fastnoisy.kernels.resnet.pointwise import Junction, closing, opening
from fastnoisy.kernels.resnet.stem import pooled_batch_norm
from fastnoisy.kernels.resnet.weights import Pointwise, channels_last, pointwise_weights
from fastnoisy.models.resnet import blocks_of


def fused_features(model: Any, images: torch.Tensor, cuts: list[torch.Tensor] | None = None) -> torch.Tensor:
    """Return `model.forward_features(images)` in training mode, computed in the images' dtype.

    The input of layer3 is appended to `cuts`.
    """
    bottlenecks: list[Any] = [block for block in blocks_of(model) if type(block) is Bottleneck]
    closings = [block.conv3 for block in bottlenecks]
    closings += [block.downsample[0] for block in bottlenecks if block.downsample is not None]
    cast = pointwise_weights([block.conv1 for block in bottlenecks], closings, images.dtype)
    with torch.autocast(images.device.type, enabled=False):
        x = pooled_batch_norm(_stem_convolve(images.permute(0, 2, 3, 1), model.conv1), model.bn1)
        junction = None
        for block in blocks_of(model):
            if cuts is not None and block is model.layer3[0]:
                cuts.append(x)
            if type(block) is Bottleneck:
                x, junction = _bottleneck(block, x, junction, cast)
            else:
                x = _basic_block(block, x)
        return x.permute(0, 3, 1, 2)


def _convolve(x: torch.Tensor, conv: nn.Conv2d) -> torch.Tensor:
    weight = channels_last(conv.weight, x.dtype)
    out = F.conv2d(x.permute(0, 3, 1, 2), weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)
    return out.permute(0, 2, 3, 1).contiguous()


def _stem_convolve(x: torch.Tensor, conv: nn.Conv2d) -> torch.Tensor:
    """Compute the 7x7 convolution of stride 2 on groups of pixels, because 3 channels starve the tensor cores.

    Each 2x8 patch of the input becomes the channels of one pixel, and so do each four output pixels in a row. The
    kernel is then 4x2, and holds the original four times, each shifted by two more columns.
    """
    images, height, width, _ = x.shape
    if width % 8 or height % 2:
        return _convolve(x, conv)

    def patches(pixels: torch.Tensor) -> torch.Tensor:
        return pixels.unflatten(2, (-1, 8)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3).permute(0, 3, 1, 2)

    weight = conv.weight.to(x.dtype).permute(0, 2, 3, 1)
    weight = torch.cat([F.pad(weight, (0, 0, 2 * shift, 9 - 2 * shift, 0, 1)) for shift in range(4)])
    out = F.conv2d(patches(F.pad(x, (0, 0, 3, 5, 3, 3))), patches(weight))
    return out.permute(0, 2, 3, 1).reshape(images, height // 2, width // 2, -1).contiguous()


def _bottleneck(
    block: Any, x: torch.Tensor, before: Junction | None, cast: dict[nn.Conv2d, Pointwise]
) -> tuple[torch.Tensor, Junction]:
    after = Junction()
    x, shortcut, sums = opening(x, cast[block.conv1], block.stride, before)
    x = batch_norm(_convolve(batch_norm(x, block.bn1, sums=sums), block.conv2), block.bn2)
    if block.downsample is not None:
        shortcut = closing(shortcut, cast[block.downsample[0]], block.downsample[1], None, after)
    return closing(x, cast[block.conv3], block.bn3, shortcut, after), after


def _basic_block(block: Any, x: torch.Tensor) -> torch.Tensor:
    shortcut = x
    if block.downsample is not None:
        shortcut = batch_norm(_convolve(x, block.downsample[0]), block.downsample[1], relu=False)
    x = batch_norm(_convolve(x, block.conv1), block.bn1)
    return batch_norm(_convolve(x, block.conv2), block.bn2, shortcut)
