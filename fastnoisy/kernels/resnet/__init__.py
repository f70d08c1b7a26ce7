"""Kernels for training a timm ResNet. The Triton ones take contiguous (batch, height, width, channels)."""
