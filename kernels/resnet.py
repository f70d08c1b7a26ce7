"""Time a ResNet50 training step on ready tensors: the fused kernels in CUDA graphs, beside timm's eager pass.

    python -m kernels.resnet [--tiny]

Both have bf16, channels_last, cuDNN's autotuner and fused AdamW. It prints JSON. benchmarks/training.py times the
whole command, and torch.compile too.
"""

import argparse
import json
import time

import torch

from fastnoisy.models.backbone import Backbone
from kernels.timing import DEVICE


def time_step(fused: bool, batch_size: int, image_size: int, steps: int) -> dict[str, float]:
    backbone = Backbone("resnet50", pretrained=False, image_size=image_size).to(DEVICE)
    for norm in backbone.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(norm.weight, 0.5)  # timm starts some at zero, and zeros multiply faster
    backbone.fused, backbone.graphed = fused, fused and DEVICE.type == "cuda"
    if not fused:
        backbone.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(backbone.parameters(), 1e-5, fused=True)
    images = torch.randn(batch_size, 3, image_size, image_size, device=DEVICE)
    images = images.to(torch.bfloat16, memory_format=torch.channels_last)
    upstream = torch.randn(batch_size, backbone.features, device=DEVICE)

    def seconds(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            backbone(images).backward(upstream)
            optimizer.step()
            optimizer.zero_grad()
        getattr(torch, DEVICE.type).synchronize()
        return time.perf_counter() - started

    return {"start_up_seconds": seconds(2), "images_per_second": steps * batch_size / seconds(steps)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    size = (2, 32, 1) if parser.parse_args().tiny else (256, 224, 30)
    torch.backends.cudnn.benchmark = True
    eager, fused = time_step(False, *size), time_step(True, *size)
    print(
        json.dumps({"eager": eager, "fused": fused, "speedup": fused["images_per_second"] / eager["images_per_second"]})
    )


if __name__ == "__main__":
    main()
