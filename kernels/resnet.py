"""Time a ResNet50 training step on ready tensors: the fused kernels in CUDA graphs, beside timm eager and compiled.

    python -m kernels.resnet [--profile] [--tiny]

All have bf16, channels_last, cuDNN's autotuner, fused AdamW and the same allocator settings. It prints JSON.
--profile adds each one's device time by kind of kernel, and its idle gaps. --tiny leaves the compiled peer out.
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import torch

from fastnoisy.distributed.devices import keep_freed_memory
from fastnoisy.models.backbone import Backbone
from kernels.profiling import profile
from kernels.timing import DEVICE


def build_step(version: str, batch_size: int, image_size: int) -> Callable[[], None]:
    backbone = Backbone("resnet50", pretrained=False, image_size=image_size).to(DEVICE)
    for norm in backbone.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(norm.weight, 0.5)  # timm starts some at zero, and zeros multiply faster
    if version == "fused":
        backbone.fused, backbone.graphed = True, DEVICE.type == "cuda"
    else:
        backbone.to(memory_format=torch.channels_last)
    if version == "compiled":
        backbone.compile(dynamic=False)
    optimizer = torch.optim.AdamW(backbone.parameters(), 1e-5, fused=True)
    images = torch.randn(batch_size, 3, image_size, image_size, device=DEVICE)
    images = images.to(torch.bfloat16, memory_format=torch.channels_last)
    upstream = torch.randn(batch_size, backbone.features, device=DEVICE)

    def step() -> None:
        backbone(images).backward(upstream)
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds(step: Callable[[], None], count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        step()
    getattr(torch, DEVICE.type).synchronize()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    batch_size, image_size, steps = (2, 32, 1) if options.tiny else (256, 224, 30)
    torch.backends.cudnn.benchmark = True
    keep_freed_memory()
    results: dict[str, Any] = {}
    for version in ("eager", "fused") if options.tiny else ("eager", "fused", "compiled"):
        step = build_step(version, batch_size, image_size)
        start_up = seconds(step, 2)
        results[version] = {
            "start_up_seconds": start_up,
            "images_per_second": steps * batch_size / seconds(step, steps),
        }
        if options.profile:
            results[version]["profile"] = profile(step, min(steps, 5))
    for peer, ratio in (("eager", "speedup"), ("compiled", "speedup_to_compiled")):
        if peer in results:
            results[ratio] = results["fused"]["images_per_second"] / results[peer]["images_per_second"]
    print(json.dumps(results, indent=1 if options.profile else None))


if __name__ == "__main__":
    main()
