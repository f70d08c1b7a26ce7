"""The input of ExpertNet's Expert (Ghiassi et al., section 3.2)."""

import torch
from torch import nn

from fastnoisy.errors import FastnoisyError
from fastnoisy.kernels.dispatch import check_logits, check_per_row, use_triton, widened

_MOST_FUSED_CLASSES = 32
"""The fused layer holds a whole input row in one tile, and is kept to 64 columns so that it fits in registers."""


def expert_input(logits: torch.Tensor, labels: torch.Tensor, backend: str = "auto") -> torch.Tensor:
    """Return [softmax(logits), one_hot(labels)], of shape (batch, 2 * classes) and of the logits' dtype.

    A label out of range, such as -1 for none, gives zeros in the second half.
    """
    check_logits(logits)
    check_per_row("labels", labels, logits)
    if labels.is_floating_point():
        raise FastnoisyError(f"Labels are integers, not {labels.dtype}.")
    if not use_triton(backend, logits.device, logits.dtype):
        one_hot = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
        return torch.cat([widened(logits).softmax(1).to(logits.dtype), one_hot.to(logits.dtype)], 1)
    from fastnoisy.kernels.expert_triton import softmax_one_hot

    return softmax_one_hot(logits.contiguous(), labels.contiguous())[0]


def expert_layer(logits: torch.Tensor, labels: torch.Tensor, layer: nn.Linear, backend: str = "auto") -> torch.Tensor:
    """Return `layer(expert_input(logits, labels))`, in one launch if the logits are fp32, detached and few."""
    fits = logits.shape[1] <= _MOST_FUSED_CLASSES and logits.dtype == torch.float32 and not logits.requires_grad
    if not (fits and use_triton(backend, logits.device)):
        return layer(expert_input(logits, labels, backend))
    from fastnoisy.kernels.expert_layer_triton import FusedFirstLayer

    check_per_row("labels", labels, logits)
    return FusedFirstLayer.apply(logits.contiguous(), labels.contiguous(), layer.weight, layer.bias)
