"""The optimizer, its state in a form that no engine owns, and the schedules of the rate and the image size."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from fastnoisy.settings import Settings

_HEAD_GAIN = 3
"""New heads on a pretrained backbone have further to go."""
_GENTLER = 50
"""Pretrained networks without BatchNorm, such as transformers, lose their features at a ResNet's rate."""


def _has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(part, nn.BatchNorm2d) for part in module.modules())


def with_default_rates(settings: Settings, backbone: nn.Module) -> Settings:
    """Fill in `lr` and `weight_decay` where they are unset."""
    batches = min(settings.batch_size, 1024) / 64
    if settings.optimizer == "adamw":
        lr, decay = (1.7e-3 if settings.pretrained else 2e-3) * math.sqrt(batches), 0.05
    else:
        lr, decay = (0.03 if settings.pretrained else 0.05) * batches, 5e-4
    if not _has_batch_norm(backbone):
        lr /= _GENTLER if settings.pretrained else 4
    return replace(
        settings,
        lr=lr if settings.lr is None else settings.lr,
        weight_decay=decay if settings.weight_decay is None else settings.weight_decay,
    )


def build_optimizer(module: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    """Return a fused optimizer whose groups each have a `peak_lr`."""
    assert settings.lr is not None
    head_gain = _HEAD_GAIN * (1 if _has_batch_norm(module) else _GENTLER)
    members: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        is_new = settings.pretrained and not name.startswith("backbone.")
        members.setdefault((is_new, parameter.ndim > 1), []).append(parameter)
    groups = [
        {
            "params": parameters,
            "peak_lr": settings.lr * (head_gain if is_new else 1),
            "weight_decay": settings.weight_decay if decays else 0.0,
        }
        for (is_new, decays), parameters in members.items()
    ]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, settings.lr, fused=True)
    return torch.optim.SGD(groups, settings.lr, momentum=0.9, nesterov=True, fused=True)


def moment_names(optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
    return ("momentum_buffer",) if isinstance(optimizer, torch.optim.SGD) else ("exp_avg", "exp_avg_sq")


def blank_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor, step: int) -> dict[str, torch.Tensor]:
    """Give a parameter zero moments at `step`, and return them."""
    state = optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in moment_names(optimizer)}
    if not isinstance(optimizer, torch.optim.SGD):
        state["step"] = torch.tensor(float(step), device=parameter.device)
    return state


def read_moments(optimizer: torch.optim.Optimizer, module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{moment}/{name}": optimizer.state[parameter][moment]
        for name, parameter in module.named_parameters()
        for moment in moment_names(optimizer)
    }


def write_moments(
    optimizer: torch.optim.Optimizer, module: nn.Module, moments: Mapping[str, torch.Tensor], step: int
) -> None:
    for name, parameter in module.named_parameters():
        state = blank_state(optimizer, parameter, step)
        for moment in moment_names(optimizer):
            state[moment].copy_(moments[f"{moment}/{name}"])


def rate_factor(progress: float, warmup: float) -> float:
    """Return the share of the peak rate at a point from 0 to 1 in a stage."""
    if progress < warmup:
        return progress / warmup
    return (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2


def image_size_at(settings: Settings, epoch: int, epochs: int) -> int:
    """With progressive resizing, the side grows evenly from half to full over the first 60% of the epochs.

    Staying small for longer is faster, but leaves the full size to the epochs whose rate is too low to adapt to it.
    """
    assert settings.image_size is not None
    grown = epoch / (0.6 * epochs)
    if not settings.progressive or grown >= 1 or epoch == epochs - 1:
        return settings.image_size
    return min(max(int(settings.image_size * (1 + grown) / 2) // 16 * 16, 16), settings.image_size)
