"""The tuned timm loop that benchmarks/inference.py compares with. It imports nothing of fastnoisy.

python -m benchmarks.inference_peer JOB.json    the loop as a command of its own
"""

import copy
import csv
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Job:
    model: str
    size: int
    classes: int
    """0 asks for features."""
    crop: float
    precision: str = "autocast"
    """autocast or weights, both bf16; or fp32."""
    batch_size: int = 32
    workers: int = 0


class Photos(Dataset):
    def __init__(self, paths: list[str], job: Job) -> None:
        self.paths = paths
        steps = transforms.Resize(int(job.size / job.crop)), transforms.CenterCrop(job.size), transforms.PILToTensor()
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def load(job: Job) -> torch.nn.Module:
    torch.backends.cudnn.benchmark = True
    options = {"img_size": job.size} if job.model.startswith("vit") else {}
    model = timm.create_model(job.model, pretrained=True, num_classes=job.classes, **options)
    return model.eval().to(DEVICE, memory_format=torch.channels_last)


def tuned_pass(model: torch.nn.Module, precision: str) -> Callable[[torch.Tensor], torch.Tensor]:
    if precision == "weights":
        model = copy.deepcopy(model).bfloat16()
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16

    @torch.inference_mode()
    def network(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, precision == "autocast"):
            return model(images.to(dtype, memory_format=torch.channels_last)).float()

    return network


def run(job: Job, network: Callable[[torch.Tensor], torch.Tensor], paths: list[str]) -> torch.Tensor:
    mean = 255 * torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN, device=DEVICE)[:, None, None]
    std = 255 * torch.tensor(timm.data.IMAGENET_DEFAULT_STD, device=DEVICE)[:, None, None]
    loader = DataLoader(Photos(paths, job), job.batch_size, num_workers=job.workers, pin_memory=DEVICE.type == "cuda")
    outputs = [network(images.to(DEVICE, non_blocking=True).float().sub_(mean).div_(std)) for images in loader]
    return torch.cat(outputs).cpu()


def main() -> None:
    place = Path(sys.argv[1])
    order = json.loads(place.read_text())
    job, paths = Job(**order["job"]), order["paths"]
    outputs = run(job, tuned_pass(load(job), job.precision), paths)
    if not job.classes:
        np.save(place.with_suffix(".npy"), outputs.half().numpy())
        return
    top = outputs.softmax(1).topk(5)
    with place.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file).writerows(zip(paths, top.indices.tolist(), top.values.tolist(), strict=True))


if __name__ == "__main__":
    main()
