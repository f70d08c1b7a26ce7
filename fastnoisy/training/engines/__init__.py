"""Engines own the gradients, the optimizer and their exchange between ranks."""

from importlib.util import find_spec

from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.training.engines.base import Engine
from fastnoisy.training.engines.plain import TorchEngine


def has_deepspeed() -> bool:
    return find_spec("deepspeed") is not None


def choose_engine(name: str, world: World) -> type[Engine]:
    if name == "auto":
        name = "deepspeed" if world.device.type == "cuda" and world.size > 1 and has_deepspeed() else "torch"
    if name == "torch":
        return TorchEngine
    if not has_deepspeed():
        raise FastnoisyError(
            "DeepSpeed is not installed. Install fastnoisy's `deepspeed` extra, or use --engine torch."
        )
    from fastnoisy.training.engines.zero import ZeroEngine

    return ZeroEngine
