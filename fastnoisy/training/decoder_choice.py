"""What `--loader auto` and `--cache auto` choose for a run."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastnoisy.console import say
from fastnoisy.distributed.workers import ranks_on_node
from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.kernels.dispatch import use_triton
from fastnoisy.loading import choice
from fastnoisy.loading.batches import Stream
from fastnoisy.loading.cache import cache_bytes
from fastnoisy.loading.choice import CPU_DECODER
from fastnoisy.loading.crashes import crashed_decoders
from fastnoisy.loading.loader import usable_decoders
from fastnoisy.loading.order import training_plans
from fastnoisy.loading.trials import BATCHES, Trials, fastest
from fastnoisy.methods.base import Method
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.room import available_memory
from fastnoisy.training.sizing import step_footprint

_SMALL = 2**30
"""Decoded bytes. A node can spare so many, and its cores decode them faster than the trials' processes start."""
_SHARE_OF_SPARE = 0.8
"""Of the GPU memory that the step leaves. The rest is for the decoder, for validation and for fragmentation."""


def should_cache(method: Method, dataset: Dataset, ids: np.ndarray, world: World) -> bool:
    """Say whether to keep the images of `ids` decoded. All ranks get the same answer."""
    settings = method.settings
    device = world.device
    if settings.cache == "off" or (settings.cache == "auto" and (settings.loader != "auto" or settings.epochs == 1)):
        return False
    needed = cache_bytes(dataset, ids)

    def obstacle() -> str | None:
        if device.type == "cuda" and not use_triton("auto", device):
            return "crops with Triton, which is not installed"
        if device.type == "cuda":
            step = step_footprint(method.module.backbone, settings, device)
            step_bytes = step.of(settings.global_batch / world.size)
            room = _SHARE_OF_SPARE * max(torch.cuda.mem_get_info(device)[0] - step_bytes, 0)
        else:
            room = (_SMALL if settings.cache == "auto" else available_memory()) / ranks_on_node()
        return (
            f"needs {needed / 1e9:.1f} GB for each rank, and {room / 1e9:.1f} GB are spare" if needed > room else None
        )

    obstacles = [found for found in world.collect(obstacle) if found]
    if obstacles and settings.cache == "on":
        raise FastnoisyError(f"--cache on {obstacles[0]}. Leave it at auto, or shard with a smaller --max-side.")
    return not obstacles


def choose_for_run(
    settings: Settings, dataset: Dataset, ids: np.ndarray, cached: bool, record: dict[str, Any], world: World
) -> tuple[str, Trials]:
    """Return the decoder's name and the trials, which are those in the run's `record` if it has any.

    The record of a run that has not begun may be empty.
    """
    trials: Trials = record.get("decoder_trials", {})
    if settings.loader != "auto":
        return settings.loader, trials
    if not choice.has_choice(world.device) or (cached and cache_bytes(dataset, ids) <= _SMALL):
        return CPU_DECODER, trials
    on_each_rank = world.collect(lambda: usable_decoders(world.device))
    names = [name for name in on_each_rank[0] if all(name in usable for usable in on_each_rank)]
    if cached:
        names = [name for name in names if name != "dali"]  # it gives no whole images
    if not trials:
        assert settings.image_size is not None
        first = Stream(ids[: BATCHES * settings.global_batch], settings.global_batch)
        plans = training_plans(dataset, [first], replace(settings, order="global"), 0, settings.image_size, world)
        trials = world.on_main(lambda: choice.try_decoders(names, dataset, plans, world.device, settings.workers))
    for crashes in world.collect(lambda: crashed_decoders(record["id"]) if record else {}):
        for name, report in crashes.items():
            if "fault" not in trials.get(name, {}):
                say(f"The run crashed beside the {name} decoder, and goes on without it. {report} has the stack.")
                trials = trials | {name: {"fault": "crashed during the run"}}
    return fastest({name: trial for name, trial in trials.items() if name in names}), trials
