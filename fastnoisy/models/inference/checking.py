"""Trying a faster form of a network on real images before it is trusted."""

from collections.abc import Callable

import torch

from fastnoisy.console import say

Network = Callable[[torch.Tensor], torch.Tensor]

_TOLERANCE = {torch.bfloat16: 0.4, torch.float32: 0.05}
"""Of the features' norm. Rounding alone puts two bf16 ResNet50s up to 0.19 apart; TF32 has 3 more bits."""


def passes_check(name: str, network: Network, images: torch.Tensor, expected: torch.Tensor) -> bool:
    """Say whether the network gives the expected features. If not, tell the user why it is not used."""
    try:
        error = float((network(images) - expected).norm())
        scale = float(expected.norm())
    except Exception as failure:  # PyTorch, oneDNN and cuDNN each have their own types
        reason = (str(failure).strip() or type(failure).__name__).splitlines()[0].rstrip(".")
    else:
        if error <= _TOLERANCE[images.dtype] * scale:
            return True
        reason = f"its features, of norm {scale:.3g}, are off by {error:.3g}"
    say(f"{name} failed its check: {reason}. A slower pass takes its place.", every_rank=True)
    return False
