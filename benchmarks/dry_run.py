"""The estimate of `train --dry-run` beside the real run, on three small jobs.

    python -m benchmarks.dry_run cifar10n/labels.csv clothing/labels.csv [--only JOB...] [--threads N]

The dry run and the real run each get a new process, and share a feature store that starts empty. Both are timed from
the call of `train` to its return. They are compared in CPU time, by default with one thread, so that other jobs on the
machine matter little. The wall time stands beside it, and means something only on a quiet machine. It prints JSON, and
exits with 1 if an estimate of CPU time is off by more than 20%.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import fastnoisy
from benchmarks.common import machine
from fastnoisy.training.api import train

TOLERANCE = 0.2
SCRATCH_CNN = {"model": "small_cnn", "pretrained": False}
JOBS: dict[str, tuple[int | None, dict[str, Any]]] = {
    # name: the rows of CIFAR-10N, or None for the clothing photos; and the settings
    "ce": (2000, SCRATCH_CNN | {"method": "ce", "epochs": 4}),
    "dat": (None, SCRATCH_CNN | {"method": "dat", "epochs": 3, "image_size": 48, "progressive": True, "cache": "off"}),
    "auto": (600, {"model": "resnet18", "epochs": 4, "image_size": 32, "teacher_size": 56}),
}


def shard_cifar(table: Path, rows: int, data: Path) -> None:
    """Shard the table's first rows, with the `worst` labels."""
    subset = data.with_suffix(".csv")
    with table.open(newline="") as source, subset.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label"])
        writer.writerows([row["path"], row["worst"]] for row in itertools.islice(csv.DictReader(source), rows))
    fastnoisy.shard(subset, data, image_root=str(table.resolve().parent))


def timed_train(folder: Path, threads: int, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, float]]:
    os.environ["FASTNOISY_CACHE"] = str(folder / "cache")
    torch.set_num_threads(threads)
    wall = time.perf_counter()
    cpu = time.process_time()
    result = train(folder / "data", folder / "run", workers=threads, **options)
    return result, {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}


def compare(folder: Path, threads: int, options: dict[str, Any]) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        estimate, dry = pool.submit(timed_train, folder, threads, options | {"dry_run": True}).result()
        summary, real = pool.submit(timed_train, folder, threads, options).result()
    last_line = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    times = {
        clock: {
            "estimate": round(estimate[clock], 1),
            "real": round(real[clock], 1),
            "error": round(estimate[clock] / real[clock] - 1, 3),
            "dry_run_itself": round(dry[clock], 1),
        }
        for clock in ("cpu_seconds", "seconds")
    }
    return times | {
        "steps": {"estimate": estimate["steps_left"], "real": summary["steps"]},
        "memory": {
            "estimate": estimate["memory"].get("gpu", estimate["memory"]["host"]),
            "real": last_line["peak_memory"],
        },
        "estimated_cpu_seconds": {stage["stage"]: round(stage["cpu_seconds"], 2) for stage in estimate["stages"]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("clothing", type=Path)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    results = {}
    for name in options.only:
        rows, settings = JOBS[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if rows is None:
                fastnoisy.shard(options.clothing, folder / "data")
            else:
                shard_cifar(options.cifar, rows, folder / "data")
            results[name] = compare(folder, options.threads, settings)
    print(json.dumps({"machine": machine(), "threads": options.threads, **results}, indent=1))
    sys.exit(any(abs(result["cpu_seconds"]["error"]) > TOLERANCE for result in results.values()))


if __name__ == "__main__":
    main()
