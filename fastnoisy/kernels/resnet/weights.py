"""Casting the model's fp32 weights to the convolutions' dtype and layout, in as few launches as possible."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn


class Pointwise(NamedTuple):
    """A 1x1 convolution."""

    weight: torch.Tensor
    """The parameter, which gets the gradient."""
    matrix: torch.Tensor
    """In the activations' dtype."""
    widened: torch.Tensor | None
    """`matrix` cast back to fp32. BatchNorm's statistics must come from the rounded weights, as the output does."""


def pointwise_weights(
    openings: Sequence[nn.Conv2d], closings: Sequence[nn.Conv2d], dtype: torch.dtype
) -> dict[nn.Conv2d, Pointwise]:
    """Cast all of a network's 1x1 convolutions together."""
    convs = [*closings, *openings]
    matrices = _cast([conv.weight.detach().flatten(1) for conv in convs], dtype)
    widened = dict(zip(closings, _cast(matrices[: len(closings)], torch.float32), strict=True))
    return {
        conv: Pointwise(conv.weight, matrix, widened.get(conv)) for conv, matrix in zip(convs, matrices, strict=True)
    }


def _cast(tensors: list[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, tensors)
    return copies


class _ChannelsLast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.dtype = weight.dtype
        return weight.to(dtype, memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        return upstream.to(ctx.dtype, memory_format=torch.contiguous_format), None


def channels_last(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the weight in cuDNN's dtype and layout. The backward pass makes one copy, where autograd's makes two."""
    return _ChannelsLast.apply(weight, dtype)
