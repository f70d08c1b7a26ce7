"""Does the tuned path learn what the plain one does? ResNet50 from scratch on real photos, and one run that is killed.

    python -m benchmarks.proof SOURCE [--out DIR] [--epochs N] [--image-size N] [--tiny]

SOURCE is anything that `shard` reads, with verified labels and a test split. The plain path is `--kernels torch
--loader torchvision`. With --out, it goes on where it stopped. It prints JSON, and fails if the paths differ.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import fastnoisy
from benchmarks.common import ROOT, machine

METHODS = ("ce", "dat", "expertnet")
PATHS: dict[str, dict[str, Any]] = {"tuned": {}, "plain": {"kernels": "torch", "loader": "torchvision"}}
_STANDARD_ERRORS = 3
"""How far apart two means of a few seeds may be. With so few seeds, two would often fail by chance."""


def train_and_score(data: Path, run: Path, options: dict[str, Any]) -> dict[str, Any]:
    summary = fastnoisy.train(data, run, **options)
    chosen = {name: summary[name] for name in ("loader", "cached", "fused", "graphed")}
    return {"accuracy": fastnoisy.eval(run, checkpoint="last")["accuracy"], "seconds": summary["seconds"], **chosen}


def compare_paths(data: Path, folder: Path, options: dict[str, Any], seeds: int) -> dict[str, Any]:
    runs: dict[str, list[dict[str, Any]]] = {path: [] for path in PATHS}
    for seed in range(seeds):
        for path, switches in PATHS.items():
            # On a GPU the cache would hide the decoders, so only the first seed has it.
            cache = "off" if seed and torch.cuda.is_available() else "auto"
            run = folder / f"{options['method']}-{path}-{seed}"
            runs[path].append(train_and_score(data, run, options | switches | {"seed": seed, "cache": cache}))
    accuracies = {path: [run["accuracy"] for run in each] for path, each in runs.items()}
    means = {path: statistics.mean(each) for path, each in accuracies.items()}
    deviations = {path: statistics.stdev(each) for path, each in accuracies.items()}
    error = (sum(deviation**2 for deviation in deviations.values()) / seeds) ** 0.5
    matches = abs(means["tuned"] - means["plain"]) <= _STANDARD_ERRORS * error
    return {"means": means, "deviations": deviations, "matches": matches, "runs": runs}


def kill_and_resume(data: Path, run: Path, options: dict[str, Any], undisturbed: Path) -> dict[str, Any]:
    """Send SIGKILL as soon as the first weights are saved, and repeat the command."""
    if not run.exists():
        script = f"import fastnoisy; fastnoisy.train({str(data)!r}, {str(run)!r}, **{options!r})"
        with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as process:
            while process.poll() is None and not (run / "model.safetensors").exists():
                time.sleep(0.02)
            process.kill()
    result = train_and_score(data, run, options)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    ours, theirs = (load_file(each / "model.safetensors") for each in (run, undisturbed))
    return result | {
        "resumed_from_step": max((line.get("resumed_from_step", 0) for line in lines), default=0),
        "same_weights": all(torch.equal(ours[name], theirs[name]) for name in theirs),
    }


def main(arguments: list[str] | None = None) -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--epochs", type=int, default=20 if on_gpu else 8)
    parser.add_argument("--image-size", type=int, default=224 if on_gpu else 64)
    parser.add_argument("--tiny", action="store_true")
    flags = parser.parse_args(arguments)
    options = {"model": "resnet50", "pretrained": False, "epochs": flags.epochs, "image_size": flags.image_size}
    if flags.tiny:
        options |= {"model": "small_cnn", "image_size": 16, "batch_size": 16}
    methods, seeds = (METHODS[:1], 2) if flags.tiny else (METHODS, 3)
    with nullcontext(flags.out) if flags.out else tempfile.TemporaryDirectory() as place:
        folder = Path(place).resolve()
        if not (folder / "data/manifest.json").exists():
            fastnoisy.shard(flags.source, folder / "data")
        results = {name: compare_paths(folder / "data", folder, options | {"method": name}, seeds) for name in methods}
        killed = kill_and_resume(folder / "data", folder / "killed", options | {"method": "ce"}, folder / "ce-tuned-0")
    print(json.dumps({"machine": machine(), "options": options, **results, "killed": killed}, indent=1))
    # A GPU adds in no fixed order, so only a CPU's resumed run can end bit for bit.
    resumed = killed["resumed_from_step"] > 0 and (on_gpu or killed["same_weights"])
    return int(not (resumed and all(result["matches"] for result in results.values())))


if __name__ == "__main__":
    sys.exit(main())
