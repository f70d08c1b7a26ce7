"""A user's own `nn.Module` as a backbone. A run stores its weights and its name, never its code or a pickle."""

import copy
import hashlib
from contextlib import suppress
from importlib import import_module

import torch
from torch import nn

from fastnoisy.errors import FastnoisyError

PREFIX = "module:"
_registered: dict[str, nn.Module] = {}


def register_model(module: nn.Module) -> str:
    """Make a module known to this process, so that runs which trained one like it can be loaded. Return its name."""
    name = _name_of(module)
    _registered[name] = copy.deepcopy(module).cpu()
    return name


def _name_of(module: nn.Module) -> str:
    """Name it by its class and its layers, since two of one class, such as nn.Sequential, may differ."""
    layers = hashlib.sha256(repr(module).encode()).hexdigest()[:8]
    return f"{PREFIX}{type(module).__module__}:{type(module).__qualname__}:{layers}"


def build_own(name: str) -> nn.Module:
    """Return a copy of the registered module, or else a new one of its class if that takes no arguments."""
    if name in _registered:
        return copy.deepcopy(_registered[name])
    with suppress(ImportError, AttributeError, TypeError, ValueError):
        _, home, class_name, _ = name.split(":")
        if not home.endswith("__main__"):  # importing that would run a program
            kind = getattr(import_module(home), class_name)
            if issubclass(kind, nn.Module) and _name_of(module := kind()) == name:
                return module
    raise FastnoisyError(
        f"The model {name} is a module of your own, which cannot be built from its name. "
        "In Python, build it as you did for `train`, and pass it to fastnoisy.register_model first."
    )


@torch.no_grad()
def output_width(module: nn.Module, image_size: int) -> int:
    was_training = module.training
    try:
        output = module.eval()(torch.zeros(2, 3, image_size, image_size))
    except RuntimeError as error:
        raise FastnoisyError(f"The module fails on images of {image_size} pixels: {error} Set image_size.") from error
    module.train(was_training)
    if not isinstance(output, torch.Tensor) or output.ndim != 2:
        raise FastnoisyError("The module must return one tensor of shape (images, features). Pool and flatten it.")
    return output.shape[1]
