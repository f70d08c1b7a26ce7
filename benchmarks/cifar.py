"""All of CIFAR-10N with ResNet18 from scratch, from start to exit, beside a tuned DataLoader loop.

    python -m benchmarks.cifar TABLE [--epochs N] [--seeds N] [--tiny]

TABLE has the columns path, split, original and aggregate. Both sides train on the first 45,000 `aggregate` labels and
validate on the other 5,000 images. Neither side's time includes the test. It prints JSON.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

import fastnoisy
from benchmarks.common import machine, timed_module, write_subset
from fastnoisy.shards.sources.listing import Columns


def compare(table: Path, scratch: Path, flags: list[object], seeds: int, variants: list[str]) -> dict[str, Any]:
    _, sharding = timed_module("fastnoisy", "shard", table, scratch / "data", "--oracle-column", "truth")
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in ("fastnoisy", *variants)}
    for seed in range(seeds):
        run, own = scratch / f"run-{seed}", [*flags, "--seed", seed]
        _, seconds = timed_module(
            "fastnoisy", "train", scratch / "data", run, "--method", "ce", "--no-pretrained", *own
        )
        runs["fastnoisy"].append({"seconds": seconds, "accuracy": fastnoisy.eval(run, checkpoint="last")["accuracy"]})
        for variant in variants:
            switches = ["--preload", *(["--compile"] if variant == "compiled" else [])]
            output, seconds = timed_module("benchmarks.plain_loop", table, *own, *switches)
            result = json.loads(output)
            runs[variant].append({"seconds": seconds - result["test_seconds"], "accuracy": result["accuracy"]})
    means = {name: {key: statistics.mean(run[key] for run in each) for key in each[0]} for name, each in runs.items()}
    fastest = min(means[variant]["seconds"] for variant in variants)
    return {
        "runs": runs,
        "means": means,
        "sharding_seconds": sharding,
        "speedup": fastest / means["fastnoisy"]["seconds"],
        "speedup_with_sharding": fastest / (means["fastnoisy"]["seconds"] + sharding),
    }


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--epochs", type=int, default=20 if on_gpu else 2)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    train, val, batch_size = (32, 8, 16) if options.tiny else (45_000, 5000, 256)
    flags = ["--model", "resnet18", "--image-size", 32, "--batch-size", batch_size, "--epochs", options.epochs]
    variants = ["eager"] if options.tiny else ["eager", "compiled"]
    with tempfile.TemporaryDirectory() as folder:
        table = write_subset(options.table, Columns("aggregate", "original", None), train, val, Path(folder) / "source")
        print(
            json.dumps({"machine": machine(), **compare(table, Path(folder), flags, options.seeds, variants)}, indent=1)
        )


if __name__ == "__main__":
    main()
