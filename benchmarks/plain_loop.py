"""The training script that a practised user would write: timm, a DataLoader, validation and a checkpoint each epoch.

    python -m benchmarks.plain_loop TABLE [--model M] [--image-size N] [--batch-size N] [--epochs N] [--compile] ...

It has the tuning of peers.py, and fastnoisy's crops, learning rate and schedule. TABLE has the columns path, split,
label and truth. It prints JSON, with the test accuracy of the last epoch.
"""

import argparse
import csv
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from timm.optim import param_groups_weight_decay
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.transforms import RandomResizedCrop

from benchmarks.peers import DEVICE, autocast, update
from fastnoisy.distributed.devices import keep_freed_memory
from fastnoisy.settings import Settings
from fastnoisy.training.optimization import rate_factor, with_default_rates


class Photos(torch.utils.data.Dataset):
    """Gives uint8, and crops and resizes in one Pillow call."""

    def __init__(self, paths: list[Path], labels: list[int], size: int, *, training: bool, preload: bool) -> None:
        self.paths, self.labels, self.size, self.training = paths, labels, size, training
        self.images = [Image.open(path).convert("RGB") for path in paths] if preload else None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        image = self.images[row] if self.images else Image.open(self.paths[row]).convert("RGB")
        if self.training:
            top, left, height, width = RandomResizedCrop.get_params(image, (Settings.min_crop_area, 1), (3 / 4, 4 / 3))
        else:
            height = width = round(min(image.size) * Settings.eval_crop)
            top, left = (image.height - height) // 2, (image.width - width) // 2
        image = image.resize((self.size, self.size), Image.Resampling.BILINEAR, (left, top, left + width, top + height))
        if self.training and np.random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(image), self.labels[row]


def make_loaders(options: argparse.Namespace) -> tuple[dict[str, DataLoader], int]:
    with options.table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    classes = {name: number for number, name in enumerate(sorted({row["label"] or row["truth"] for row in rows}))}
    loaders = {}
    for split in ("train", "val", "test"):
        training = split == "train"
        if own := [row for row in rows if row["split"] == split]:
            paths = [options.table.parent / row["path"] for row in own]
            labels = [classes[row["label" if training else "truth"]] for row in own]
            loaders[split] = DataLoader(
                Photos(paths, labels, options.image_size, training=training, preload=options.preload),
                options.batch_size,
                shuffle=training,
                drop_last=training,
                num_workers=options.workers,
                persistent_workers=options.workers > 0,
                pin_memory=DEVICE.type == "cuda",
            )
    return loaders, len(classes)


def train(options: argparse.Namespace) -> dict[str, float]:
    loaders, classes = make_loaders(options)
    model = timm.create_model(options.model, num_classes=classes).to(DEVICE, memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(model.pretrained_cfg[name], device=DEVICE) for name in ("mean", "std"))
    settings = with_default_rates(Settings(batch_size=options.batch_size, pretrained=False), model)
    groups = param_groups_weight_decay(model, settings.weight_decay)
    optimizer = torch.optim.AdamW(groups, settings.lr, fused=True)
    mode = "reduce-overhead" if DEVICE.type == "cuda" else None
    compiled = torch.compile(model, dynamic=False, mode=mode) if options.compile else model

    def logits(network: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
        with autocast():
            return network(((images.to(DEVICE, non_blocking=True) - mean) / std).permute(0, 3, 1, 2))

    @torch.inference_mode()
    def accuracy(split: str) -> float:
        model.eval()
        right = sum((logits(model, images).argmax(1).cpu() == labels).sum() for images, labels in loaders[split])
        return float(right / len(loaders[split].dataset))

    steps, result = len(loaders["train"]), {}
    for epoch in range(options.epochs):
        model.train()
        started = time.perf_counter()
        for step, (images, labels) in enumerate(loaders["train"]):
            for group in optimizer.param_groups:
                group["lr"] = settings.lr * rate_factor((epoch + (step + 0.5) / steps) / options.epochs, settings)
            F.cross_entropy(logits(compiled, images), labels.to(DEVICE, non_blocking=True)).backward()
            update(optimizer)
        getattr(torch, DEVICE.type).synchronize()
        result["images_per_second"] = steps * options.batch_size / (time.perf_counter() - started)
        result["val_accuracy"] = accuracy("val")
        with tempfile.TemporaryFile() as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    if "test" in loaders:
        started = time.perf_counter()
        result["accuracy"] = accuracy("test")
        result["test_seconds"] = time.perf_counter() - started
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    # On a CPU, worker processes only take the cores from the step.
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)) - 1 if DEVICE.type == "cuda" else 0)
    parser.add_argument("--preload", action="store_true", help="decode once, as torchvision's CIFAR10 does")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(options.seed)
    np.random.seed(options.seed)
    torch.backends.cudnn.benchmark = True
    print(json.dumps(train(options)))


if __name__ == "__main__":
    main()
