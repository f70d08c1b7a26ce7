"""The optimizer, its state in a form that no engine owns, and the schedules of the rate and the image size."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from fastnoisy.models.classifier import Classifier
from fastnoisy.settings import Settings

_HEAD_GAIN = 3
"""New heads on a pretrained backbone have further to go."""
_GENTLER = 50
"""Pretrained networks without BatchNorm, such as transformers, lose their features at a ResNet's rate."""
_FAR_BELOW_PRETRAINING = 112
"""Pixels: half the usual side. A student of smaller images has more to relearn, and its teacher keeps it on course."""
_RELEARNING_GAIN = 2
"""At 64 pixels it gained 2.6 points, and a gain of 4 did less."""


def _has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(part, nn.BatchNorm2d) for part in module.modules())


def _relearns(settings: Settings) -> bool:
    is_small = settings.image_size is not None and settings.image_size < _FAR_BELOW_PRETRAINING
    return is_small and settings.has_teacher and settings.pretrained and settings.init is None


def with_default_rates(settings: Settings, backbone: nn.Module) -> Settings:
    """Fill in `lr` and `weight_decay` where they are unset."""
    batches = min(settings.global_batch, 1024) / 64
    if settings.optimizer in ("adamw", "adam"):
        lr = (1.7e-3 if settings.starts_trained else 2e-3) * math.sqrt(batches)
        decay = 0.05 if settings.optimizer == "adamw" else 0.0
    else:
        lr = (0.03 if settings.starts_trained else 0.05) * batches
        decay = 5e-4
    if not _has_batch_norm(backbone):
        lr /= _GENTLER if settings.starts_trained else 4
    elif _relearns(settings):
        lr *= _RELEARNING_GAIN
    return replace(
        settings,
        lr=lr if settings.lr is None else settings.lr,
        weight_decay=decay if settings.weight_decay is None else settings.weight_decay,
    )


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that are not frozen, by name. Only they have moments."""
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def build_optimizer(module: Classifier, settings: Settings) -> torch.optim.Optimizer:
    """Return an optimizer, fused where torch has one, whose groups each have a `peak_lr`."""
    assert settings.lr is not None
    head_gain = _HEAD_GAIN * (1 if _has_batch_norm(module) or module.starts_warm else _GENTLER)
    in_backbones = {parameter for backbone in module.backbones() for parameter in backbone.parameters()}
    members: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for parameter in trainable(module).values():
        is_new = settings.starts_trained and parameter not in in_backbones
        members.setdefault((is_new, parameter.ndim > 1), []).append(parameter)
    groups = [
        {
            "params": parameters,
            "peak_lr": settings.lr * (head_gain if is_new else 1),
            "weight_decay": settings.weight_decay if decays else 0.0,
        }
        for (is_new, decays), parameters in members.items()
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, settings.lr, momentum=0.9, nesterov=settings.nesterov, fused=True)
    if settings.optimizer == "rmsprop":  # with Inception's constants
        return torch.optim.RMSprop(groups, settings.lr, alpha=0.9, eps=1.0, momentum=0.9)
    return (torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam)(groups, settings.lr, fused=True)


def moment_names(optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
    if isinstance(optimizer, torch.optim.RMSprop):
        return "square_avg", "momentum_buffer"
    return ("momentum_buffer",) if isinstance(optimizer, torch.optim.SGD) else ("exp_avg", "exp_avg_sq")


def blank_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor, step: int) -> dict[str, torch.Tensor]:
    """Give a parameter zero moments at `step`, and return them."""
    state = optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in moment_names(optimizer)}
    if not isinstance(optimizer, torch.optim.SGD):
        state["step"] = torch.tensor(float(step), device=parameter.device if optimizer.defaults.get("fused") else "cpu")
    return state


def read_moments(optimizer: torch.optim.Optimizer, module: nn.Module) -> dict[str, torch.Tensor]:
    """A parameter that has had no gradient yet has moments of zero."""
    moments = {}
    for name, parameter in trainable(module).items():
        state = optimizer.state.get(parameter)
        for moment in moment_names(optimizer):
            moments[f"{moment}/{name}"] = state[moment] if state else torch.zeros_like(parameter)
    return moments


def write_moments(
    optimizer: torch.optim.Optimizer, module: nn.Module, moments: Mapping[str, torch.Tensor], step: int
) -> None:
    for name, parameter in trainable(module).items():
        state = blank_state(optimizer, parameter, step)
        for moment in moment_names(optimizer):
            state[moment].copy_(moments[f"{moment}/{name}"])


def rate_factor(progress: float, settings: Settings) -> float:
    """Return the share of the peak rate at a point from 0 to 1 in a stage."""
    if progress < settings.warmup:
        return progress / settings.warmup
    if settings.schedule == "step":
        return 0.1 ** (progress // settings.decay_after)
    if settings.schedule == "linear":
        return (1 - progress) / (1 - settings.decay_after) if progress > settings.decay_after else 1.0
    if settings.schedule == "constant":
        return 1.0
    return (1 + math.cos(math.pi * (progress - settings.warmup) / (1 - settings.warmup))) / 2


def image_size_at(settings: Settings, epoch: int, epochs: int) -> int:
    """With progressive resizing, the side grows evenly from half to full over the first 60% of the epochs.

    Staying small for longer is faster, but leaves the full size to the epochs whose rate is too low to adapt to it.
    """
    assert settings.image_size is not None
    grown = epoch / (0.6 * epochs)
    if not settings.progressive or grown >= 1 or epoch == epochs - 1:
        return settings.image_size
    return min(max(int(settings.image_size * (1 + grown) / 2) // 16 * 16, 16), settings.image_size)
