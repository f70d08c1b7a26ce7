"""Choosing between a Triton kernel and its PyTorch reference, and the checks that they share."""

import os
from importlib.util import find_spec

import torch

from fastnoisy.errors import FastnoisyError, unknown

BACKENDS = ("auto", "triton", "torch")
HAS_TRITON = find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
MASKED = -1e30
"""Stands in for a logit of -inf: its probability is 0 too, but its product with 0 is not NaN."""


def use_triton(backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    supported = dtype in (torch.float32, torch.float16, torch.bfloat16)
    if backend != "triton":
        return backend == "auto" and HAS_TRITON and device.type == "cuda" and supported
    if not HAS_TRITON:
        raise FastnoisyError("The Triton kernels need the triton package. Install it, or choose 'torch'.")
    if device.type != "cuda" and not INTERPRETED:
        raise FastnoisyError("The Triton kernels need a CUDA device, or TRITON_INTERPRET=1. Choose 'auto' or 'torch'.")
    if not supported:
        raise FastnoisyError(f"The Triton kernels take fp32, fp16 and bf16, not {dtype}. Choose 'torch'.")
    return True


def check_logits(logits: torch.Tensor) -> None:
    if logits.ndim != 2 or logits.shape[1] < 1 or not logits.is_floating_point():
        raise FastnoisyError(f"Logits are floats of shape (batch, classes), not {logits.dtype} {tuple(logits.shape)}.")


def check_per_row(name: str, values: torch.Tensor, logits: torch.Tensor) -> None:
    if values.shape != logits.shape[:1] or values.device != logits.device:
        raise FastnoisyError(
            f"The {name} need shape {tuple(logits.shape[:1])} on {logits.device}, like the logits' rows, "
            f"not {tuple(values.shape)} on {values.device}."
        )


def widened(logits: torch.Tensor) -> torch.Tensor:
    """Return the logits as the kernels read them: in fp32 or more, and with MASKED for -inf."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).clamp(min=MASKED)
