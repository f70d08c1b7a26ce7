"""The loops that fastnoisy is measured against, each at its best.

They use timm's model with channels_last weights, bf16 autocast where the hardware has it, fused AdamW, cuDNN's
autotuner and the allocator settings of fastnoisy. Their batches are ready tensors on the device, so they pay nothing
for loading.

    python -m benchmarks.peers ce dat expertnet [--compile]
"""

import argparse
import json
import time
from collections.abc import Callable

import timm
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.common import CLASSES
from fastnoisy.distributed.devices import compute_dtype, keep_freed_memory, peak_memory
from fastnoisy.models import small_images  # noqa: F401 (registers the model)

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = compute_dtype("auto", DEVICE)
Step = Callable[[], int]
"""Trains for one iteration, and returns how many images that would have loaded."""


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, torch.bfloat16 == DTYPE)


def adamw(*modules: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(nn.ModuleList(modules).parameters(), 1e-4, fused=True)


def update(*optimizers: torch.optim.Optimizer) -> None:
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def new_head(backbone: nn.Module) -> nn.Module:
    return nn.Linear(backbone.num_features, CLASSES, device=DEVICE)


def ce(backbone: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> Step:
    head = new_head(backbone)
    optimizer = adamw(backbone, head)

    def step() -> int:
        with autocast():
            loss = F.cross_entropy(head(backbone(images)), labels)
        loss.backward()
        update(optimizer)
        return len(images)

    return step


def dat(backbone: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> Step:
    """The authors' schedule: four forward and backward passes of the backbone, and three updates, for two batches."""
    head, rival, others = new_head(backbone), new_head(backbone), images.flip(0)
    for_backbone, for_head, for_rival = adamw(backbone), adamw(head), adamw(rival)

    def noisy_loss() -> torch.Tensor:
        with autocast():
            features = backbone(images)
            return F.cross_entropy(head(features), labels) + F.cross_entropy(rival(features), labels)

    def discrepancy() -> torch.Tensor:
        with autocast():
            features = backbone(others)
            log_p, log_q = head(features).float().log_softmax(1), rival(features).float().log_softmax(1)
        return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(1).mean()

    def step() -> int:
        noisy_loss().backward()
        update(for_backbone, for_head, for_rival)
        noisy_loss().backward()
        (-0.1 * discrepancy()).backward()
        update(for_rival)
        for_backbone.zero_grad()
        discrepancy().backward()
        update(for_backbone)
        for_head.zero_grad()
        for_rival.zero_grad()
        return 2 * len(images)

    return step


def expertnet(backbone: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> Step:
    """Algorithm 1, line by line: predict, train the Expert, predict with it, train the Amateur."""
    head, given = new_head(backbone), labels.flip(0)
    hidden = [layer for inputs in (2 * CLASSES, 128, 128) for layer in (nn.Linear(inputs, 128), nn.LeakyReLU())]
    expert = nn.Sequential(*hidden, nn.Linear(128, CLASSES)).to(DEVICE)
    for_amateur, for_expert = adamw(backbone, head), adamw(expert)

    def step() -> int:
        backbone.eval()
        with torch.no_grad(), autocast():
            z = torch.cat([head(backbone(images)).float().softmax(1), F.one_hot(given, CLASSES)], 1)
        backbone.train()
        F.cross_entropy(expert(z), labels).backward()
        update(for_expert)
        with torch.no_grad():
            targets = expert(z).softmax(1)
        with autocast():
            loss = F.cross_entropy(head(backbone(images)), targets)
        loss.backward()
        update(for_amateur)
        return len(images)

    return step


def measure(step: Step, seconds: float) -> dict[str, float]:
    for _ in range(3):
        step()
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()  # what the autotuners tried is no part of the peak
        peak_memory(DEVICE)
    wait = getattr(torch, DEVICE.type).synchronize
    wait()
    images, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        images += step()
    wait()
    return {"images_per_second": images / (time.perf_counter() - started), "peak_memory": peak_memory(DEVICE)}


def main() -> None:
    loops = {loop.__name__: loop for loop in (ce, dat, expertnet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="+", choices=loops)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    keep_freed_memory()
    backbone = timm.create_model(options.model, num_classes=0).to(DEVICE, memory_format=torch.channels_last)
    if options.compile:
        backbone.compile(dynamic=False)
    images = torch.randn(options.batch_size, 3, options.image_size, options.image_size)
    images = images.to(DEVICE, DTYPE, memory_format=torch.channels_last)
    labels = torch.randint(CLASSES, (options.batch_size,), device=DEVICE)
    print(json.dumps({name: measure(loops[name](backbone, images, labels), options.seconds) for name in options.loops}))


if __name__ == "__main__":
    main()
