"""What every Triton launch needs."""

from typing import Any

import torch

from fastnoisy.kernels.dispatch import INTERPRETED


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument, which Triton does not do by itself."""
    if 0 in grid:
        return
    if first.is_cuda and first.device.index != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[grid](first, *args, **options)
    else:
        kernel[grid](first, *args, **options)


def new_output(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Allocate a kernel's output. The caller casts it to `like.dtype`, which on a GPU is a no-op.

    The interpreter's casts to bf16 are wrong, so there the kernel stores fp32 and torch does the cast.
    """
    return like.new_empty(shape, dtype=torch.float32 if INTERPRETED and like.dtype == torch.bfloat16 else like.dtype)
