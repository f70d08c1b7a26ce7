"""What `auto` means on this machine: fused kernels, torch.compile and CUDA graphs."""

import torch

from fastnoisy.distributed.devices import compute_dtype, keep_freed_memory
from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.kernels.dispatch import use_triton
from fastnoisy.methods.base import Method
from fastnoisy.models.acceleration import Acceleration
from fastnoisy.models.resnet import can_fuse
from fastnoisy.settings import Settings

COMPILE_PAYS_FROM = 2_000_000
"""Images for each rank. A cautious guess at where a minute or two of compiling is earned back."""
FUSING_PAYS_FROM = 200
"""Steps. On an H200 each saves 28 ms. A machine's first run also compiles the kernels, which Triton then caches."""
REPLAY_PAYS_FROM = 20
"""Steps in an epoch. Capturing and checking its graph takes the time of about four."""
_SMALL_BATCH, _SMALL_NETWORK = 2**22, 30_000_000
"""Pixels and weights. Larger steps keep a GPU busy anyway, and the check of a replay holds their activations twice."""


def accelerate(method: Method, settings: Settings, world: World, engine: str, samples: int) -> Acceleration:
    """Switch on what was asked for, and what pays back its start-up in this run."""
    device = world.device
    backbone = method.module.backbone
    on_gpu = device.type == "cuda"
    images = samples * settings.epochs / world.size
    # ZeRO-3 gathers a layer's weights in hooks around that layer's own forward, which none of the three runs.
    gathers = engine == "deepspeed" and settings.zero_stage == 3
    if gathers and "on" in (settings.compile, settings.cuda_graphs):
        raise FastnoisyError("ZeRO-3 works with neither --compile nor --cuda-graphs. Use --zero-stage 1 or 2.")
    if settings.cuda_graphs == "on" and settings.compile == "on" and settings.accumulation > 1:
        raise FastnoisyError("The graphs of torch.compile cannot accumulate gradients. Leave --compile at auto.")
    if settings.cuda_graphs == "on" and not on_gpu:
        raise FastnoisyError("--cuda-graphs needs a CUDA device. Leave it at auto.")

    has_triton = use_triton(settings.kernels, device)
    fused = settings.kernels != "torch" and settings.compile != "on" and not gathers and can_fuse(backbone.net)
    if on_gpu:
        pays = settings.kernels == "triton" or samples * settings.epochs / settings.global_batch >= FUSING_PAYS_FROM
        fused = fused and has_triton and pays and compute_dtype(settings.precision, device) == torch.bfloat16
    can_compile = on_gpu and not (fused or gathers or settings.cuda_graphs == "on")
    compiled = _switch(settings.compile, can_compile and images >= COMPILE_PAYS_FROM)
    graphed = _switch(settings.cuda_graphs, fused and on_gpu)  # Python launches them slower than the GPU runs them
    can_replay = on_gpu and not compiled and world.size == 1 and engine == "torch" and _has_small_fixed_step(method)
    replayed = can_replay and _switch(settings.cuda_graphs, samples / settings.global_batch >= REPLAY_PAYS_FROM)

    for each in method.module.backbones():
        each.fused = fused
        each.graphed = graphed and not (compiled or replayed)
    if compiled:
        method.module.compile(dynamic=False, mode="reduce-overhead" if graphed else None)
        method.loss = torch.compile(method.loss, dynamic=False)  # type: ignore[method-assign]
    if on_gpu:
        torch.backends.cudnn.benchmark = True
    keep_freed_memory()
    method.acceleration = Acceleration(fused, compiled, graphed, replayed)
    return method.acceleration


def _has_small_fixed_step(method: Method) -> bool:
    """A subclass may add host logic to its parent's step, so it must say for itself that it has none."""
    settings = method.settings
    backbone = method.module.backbone
    weights = sum(parameter.numel() for parameter in backbone.parameters())
    is_small = settings.global_batch * backbone.image_size**2 <= _SMALL_BATCH and weights <= _SMALL_NETWORK
    has_fused_optimizer = settings.optimizer != "rmsprop"  # without one, the guard reads its flag back
    return is_small and has_fused_optimizer and vars(type(method)).get("replayable", False)


def _switch(setting: str, automatic: bool) -> bool:
    return automatic if setting == "auto" else setting == "on"
