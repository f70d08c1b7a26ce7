"""The audit's speed. It prints JSON. For its accuracy on real images, see benchmarks.posterior.

python -m benchmarks.audit scale SAMPLES CLASSES   ranking random clusters of 384 features, with 30% wrong labels
python -m benchmarks.audit whole CIFAR10N ROWS     from JPEG files to flagged labels, beside timm and cleanlab
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import average_precision_score, f1_score

import fastnoisy
from benchmarks import inference_peer as peer
from benchmarks.common import machine, write_subset
from benchmarks.posterior import Case, cleanlab, numbered, read_columns
from fastnoisy.auditing.near_duplicates import find_near_duplicates
from fastnoisy.auditing.ranking import Ranking, rank_labels
from fastnoisy.distributed.devices import compute_dtype, keep_freed_memory
from fastnoisy.distributed.workers import usable_cores
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels
from fastnoisy.shards.sources.listing import Columns

_SIDE = 112


def score(wrong: np.ndarray, suspicion: np.ndarray, flagged: np.ndarray, seconds: float) -> dict[str, float]:
    return {"ap": average_precision_score(wrong, suspicion), "f1": f1_score(wrong, flagged), "seconds": seconds}


def parts_of(features: torch.Tensor) -> Any:
    return lambda ids: ((part, features[part]) for part in np.array_split(ids, len(ids) // 8192 + 1))


def ours(features: torch.Tensor, given: np.ndarray, wrong: np.ndarray) -> dict[str, float]:
    started = time.perf_counter()
    ranking: Ranking = rank_labels(parts_of(features), Labels(given, np.full(len(given), ABSENT)), given.max() + 1)
    seconds, wrong, error = time.perf_counter() - started, wrong[ranking.ids], ranking.error_probability
    gaps = np.bincount((error * 10).astype(int).clip(max=9), error - wrong)
    notes = {
        "noise_rate": float(error.mean()),
        "true_rate": wrong.mean(),
        "calibration_error": abs(gaps).sum() / len(wrong),
    }
    return score(wrong, error, ranking.flagged, seconds) | notes


def scale(samples: int, classes: int) -> dict[str, Any]:
    torch.manual_seed(0)
    truth, centres = torch.randint(classes, (samples,)), torch.randn(classes, 384) * (0.15 if classes < 100 else 0.6)
    features = torch.empty(samples, 384, dtype=torch.half)
    for rows, labels in zip(features.split(10_000), truth.split(10_000), strict=True):
        rows.copy_(centres[labels] + torch.randn(len(labels), 384))
    given = torch.where(torch.rand(samples) < 0.3, (truth + torch.randint(1, classes, (samples,))) % classes, truth)
    result, started = ours(features, given.numpy(), (given != truth).numpy()), time.perf_counter()
    find_near_duplicates(parts_of(features), np.arange(samples))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return result | {"near_duplicate_seconds": time.perf_counter() - started, "peak_memory": peak}


def whole(table: Path, rows: int) -> dict[str, Any]:
    """Each side starts with no features. Ours also shards, checks the images and writes its pages."""
    columns = read_columns(table, rows)
    truth, given = (numbered(columns[name], columns["original"]) for name in ("original", "worst"))
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as place:
        scratch = Path(place)
        os.environ["FASTNOISY_CACHE"] = str(scratch / "cache")
        source = write_subset(table, Columns("worst"), rows, 0, scratch / "source")
        source.write_text("".join(source.read_text().splitlines(keepends=True)[: rows + 1]))  # without the test split
        started = time.perf_counter()
        fastnoisy.shard(source, scratch / "data")
        summary = fastnoisy.audit(scratch / "data", scratch / "audit", image_size=_SIDE)
        our_seconds = time.perf_counter() - started

    started = time.perf_counter()
    precision = "weights" if compute_dtype("auto", peer.DEVICE) == torch.bfloat16 else "fp32"
    job = peer.Job(summary["features"], _SIDE, 0, 1.0, precision, workers=usable_cores())
    paths = [str(table.parent / path) for path in columns["path"]]
    features = peer.run(job, peer.tuned_pass(peer.load(job), precision), paths).numpy()
    cleanlab(Case(features, truth, given))
    peer_seconds = time.perf_counter() - started
    return {"seconds": {"fastnoisy": our_seconds, "peer": peer_seconds}, "speedup": peer_seconds / our_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["scale", "whole"])
    parser.add_argument("values", nargs=2)
    options = parser.parse_args()
    first, second = options.values
    result = whole(Path(first), int(second)) if options.part == "whole" else scale(int(first), int(second))
    print(json.dumps({"machine": machine(), **result}, indent=1))


if __name__ == "__main__":
    main()
