"""A 1x1 convolution and its training-mode BatchNorm as one convolution, in plain PyTorch.

A CPU runs this; `pointwise.closing` is the same algebra in Triton. BatchNorm's mean and variance follow from the
mean and covariance of the narrow input, so the wide tensor between the convolution and BatchNorm is never stored.
"""

from typing import Any

import torch
from torch import nn

_CHUNK = 2**20
"""Elements that are converted to fp32 at a time. At 4 MB, the copy adds little to the peak memory."""


class _Moments(torch.autograd.Function):
    """The mean and covariance of a matrix's rows in fp32 or more, with no copy of the matrix kept in that dtype."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        count, width = rows.shape
        dtype = torch.promote_types(rows.dtype, torch.float32)
        total, gram = rows.new_zeros(width, dtype=dtype), rows.new_zeros((width, width), dtype=dtype)
        for chunk in rows.split(max(_CHUNK // width, 1)):
            chunk = chunk.to(dtype)
            total += chunk.sum(0)
            gram.addmm_(chunk.T, chunk)
        mean = total / count
        ctx.save_for_backward(rows, mean)
        return mean, gram / count - mean.outer(mean)

    @staticmethod
    def backward(ctx: Any, d_mean: torch.Tensor, d_covariance: torch.Tensor) -> torch.Tensor:
        rows, mean = ctx.saved_tensors
        matrix = ((d_covariance + d_covariance.T) / len(rows)).to(rows.dtype)
        offset = d_mean / len(rows) - mean @ matrix.to(mean.dtype)
        return torch.addmm(offset.to(rows.dtype), rows, matrix)


def folded_batch_norm(x: torch.Tensor, conv: nn.Conv2d, norm: Any) -> torch.Tensor:
    """Return norm(conv(x)) for x of shape (batch, channels, height, width), and update the running statistics."""
    with torch.autocast(x.device.type, enabled=False):
        if conv.stride != (1, 1):  # unlike a slice, a pool keeps its gradient channels_last
            x = nn.functional.avg_pool2d(x, 1, conv.stride)
        rows, weight = x.permute(0, 2, 3, 1).flatten(0, 2), conv.weight.flatten(1)
        mean, covariance = _Moments.apply(rows)
        variance = (weight @ covariance * weight).sum(1).clamp(min=0)
        with torch.no_grad():
            norm.running_mean.lerp_(weight @ mean, norm.momentum)
            norm.running_var.lerp_(variance * len(rows) / max(len(rows) - 1, 1), norm.momentum)
            norm.num_batches_tracked += 1
        folded = (weight * (norm.weight * (variance + norm.eps).rsqrt())[:, None]).to(x.dtype)
        bias = (norm.bias - folded.to(mean.dtype) @ mean).to(x.dtype)
        return nn.functional.conv2d(x, folded[:, :, None, None], bias)
