"""Triton kernels for training a timm ResNet. Activations are contiguous (batch, height, width, channels)."""
