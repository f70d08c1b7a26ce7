"""Fused Triton kernels for any training loop, each beside its PyTorch reference."""

from fastnoisy.kernels.discrepancy import discrepancy_loss
from fastnoisy.kernels.expert import expert_input

__all__ = ["discrepancy_loss", "expert_input"]
