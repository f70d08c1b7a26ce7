"""Choosing a decoder by trial."""

from collections.abc import Iterable

import torch

from fastnoisy.console import say
from fastnoisy.loading.images import Images
from fastnoisy.loading.loader import default_workers, usable_decoders
from fastnoisy.loading.order import Plan
from fastnoisy.loading.trials import Trials, fastest, run_trials

CPU_DECODER = "torchvision"
_WORTH_A_TRIAL = 30_000
"""Images in a single pass. The CPU's threads decode fewer in about the time that the trials take."""


def choose_for_pass(images: Images, plans: Iterable[Plan], count: int, device: torch.device) -> str:
    """Return the decoder for one pass of this process over `count` images, which begins with `plans`."""
    if not has_choice(device) or count < _WORTH_A_TRIAL:
        return CPU_DECODER
    return fastest(try_decoders(usable_decoders(device), images, plans, device, None))


def has_choice(device: torch.device) -> bool:
    """On a CPU, the other libraries are slower than our threads."""
    return device.type == "cuda"


def try_decoders(
    names: list[str], images: Images, plans: Iterable[Plan], device: torch.device, workers: int | None
) -> Trials:
    trials = run_trials(names, images, plans, device, workers or default_workers(device))
    for name, trial in trials.items():
        say(f"The {name} decoder " + (trial.get("fault") or f"gives {trial['images_per_second']:,.0f} images/s") + ".")
    return trials
