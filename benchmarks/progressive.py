"""Time and accuracy of `train --progressive`, beside a tuned loop at a fixed size.

    python -m benchmarks.progressive DATA [--epochs 5] [--seeds 3]

Both fine-tune a pretrained ResNet50 with cross-entropy, on the same batches and crops and with the same optimizer and
schedule, and are scored on test after their last epoch. The peer's clock runs only during its steps; ours also counts
decoding, validation and checkpoints. It prints JSON.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch.nn import functional as F

from benchmarks.common import machine, run_module
from benchmarks.peers import DEVICE, DTYPE, autocast, update
from fastnoisy.distributed.devices import keep_freed_memory
from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Stream
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.loader import Loader, choose_decoder
from fastnoisy.loading.order import evaluation_plans, steps_in_epoch, training_plans
from fastnoisy.models.backbone import Backbone
from fastnoisy.models.classifier import Classifier
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training.optimization import build_optimizer, rate_factor, with_default_rates

SIZE, BATCH = 224, 32


def fixed_size(data: Path, epochs: int, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    torch.backends.cudnn.benchmark = True
    keep_freed_memory()
    dataset, world = Dataset(data), World(DEVICE)
    model = Classifier(Backbone("resnet50", pretrained=True, image_size=SIZE), len(dataset.classes))  # timm's own pass
    model.to(DEVICE, memory_format=torch.channels_last)
    settings, config = (
        with_default_rates(Settings(batch_size=BATCH, seed=seed), model),
        model.backbone.net.pretrained_cfg,
    )
    loader = Loader(
        dataset, Pixels(config["mean"], config["std"], DTYPE, DEVICE), choose_decoder("torchvision", DEVICE)
    )
    optimizer, streams = (
        build_optimizer(model, settings),
        [Stream(dataset.labels.only(dataset.split("train")).with_given(), BATCH)],
    )
    given, truth = (
        torch.tensor(labels, device=DEVICE).long() for labels in (dataset.labels.given, dataset.labels.best())
    )
    steps, wait, seconds = steps_in_epoch(streams), getattr(torch, DEVICE.type).synchronize, 0.0
    for epoch in range(epochs):
        batches = list(loader.batches(training_plans(dataset, streams, settings, epoch, SIZE, world)))
        wait()
        started = time.perf_counter()
        for step, batch in enumerate(batches):
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * rate_factor((epoch + (step + 0.5) / steps) / epochs, settings)
            with autocast():
                losses = F.cross_entropy(model.classify(batch.images), given[batch.ids], reduction="none")
            (losses @ batch.weights).backward()
            update(optimizer)
        wait()
        seconds += time.perf_counter() - started
    test, correct = dataset.split("test"), 0.0
    with torch.no_grad(), autocast():
        for batch in loader.batches(evaluation_plans(dataset, test, settings, SIZE, world)):
            correct += float(batch.weights[model.eval().classify(batch.images).argmax(1) == truth[batch.ids]].sum())
    return {"seconds": seconds, "accuracy": correct / len(test)}


def progressive(data: Path, epochs: int, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as run:
        flags = ["--epochs", epochs, "--seed", seed, "--batch-size", BATCH, "--image-size", SIZE]
        run_module("fastnoisy", "train", data, run, "--method", "ce", "--progressive", *flags)
        accuracy = json.loads(run_module("fastnoisy", "eval", run, "--checkpoint", "last", "--json"))["accuracy"]
        return {"seconds": json.loads(Path(run, "summary.json").read_text())["seconds"], "accuracy": accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    runs: dict[str, list[dict[str, float]]] = {"fixed_size": [], "progressive": []}
    for seed in range(options.seeds):
        for loop in (fixed_size, progressive):
            runs[loop.__name__].append(loop(options.data, options.epochs, seed))
    means = {name: {key: statistics.mean(run[key] for run in each) for key in each[0]} for name, each in runs.items()}
    speedup = means["fixed_size"]["seconds"] / means["progressive"]["seconds"]
    print(json.dumps({"machine": machine(), "runs": runs, "means": means, "speedup": speedup}, indent=1))


if __name__ == "__main__":
    main()
