"""The audit's ranking beside cleanlab's, on the same features; and at scale. It prints JSON.

    python -m benchmarks.audit cifar TABLE SCRATCH    the first 10,000 images of CIFAR-10N; needs cleanlab
    python -m benchmarks.audit scale SAMPLES CLASSES  random clusters of 384 features, with 30% wrong labels

TABLE has the columns path, split, original, aggregate, random1 and worst. cleanlab gets five-fold predictions of the
logistic regression whose strength gives the best held-out likelihood. The speed is given with and without that search.
"""

import argparse
import csv
import json
import resource
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, log_loss
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler

import fastnoisy
from benchmarks.common import machine, write_subset
from fastnoisy.auditing.near_duplicates import find_near_duplicates
from fastnoisy.auditing.ranking import Ranking, rank_labels
from fastnoisy.distributed.world import join_world
from fastnoisy.features import default_encoder, stored_features
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, MANIFEST
from fastnoisy.shards.labels import Labels
from fastnoisy.shards.sources.listing import Columns

_STRENGTHS = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)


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


def cleanlab(features: torch.Tensor, given: np.ndarray, wrong: np.ndarray) -> dict[str, float]:
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    x, fits = StandardScaler().fit_transform(features.float().numpy()), []
    for strength in _STRENGTHS:
        started = time.perf_counter()
        p = cross_val_predict(LogisticRegression(C=strength, max_iter=300), x, given, cv=5, method="predict_proba")
        fits.append((log_loss(given, p), time.perf_counter() - started, strength, p))
    _, one_fit, strength, p = min(fits, key=lambda fit: fit[0])
    started = time.perf_counter()
    suspicion, flagged = 1 - get_label_quality_scores(given, p), find_label_issues(given, p, n_jobs=1)
    rest = time.perf_counter() - started
    notes = {"strength": strength, "seconds_without_search": one_fit + rest}
    return score(wrong, suspicion, flagged, sum(fit[1] for fit in fits) + rest) | notes


def cifar(table: Path, scratch: Path) -> dict[str, Any]:
    if not (scratch / "data" / MANIFEST).exists():
        subset = write_subset(table, Columns("original"), 10_000, 0, scratch / "subset")
        fastnoisy.shard(subset, scratch / "data", keep_leaks=True)
    dataset = Dataset(scratch / "data")
    ids, world, results = dataset.split("train"), join_world(), {}
    features = stored_features(dataset, ids, default_encoder(dataset, world.device, image_size=112), world).tensor(ids)
    with table.open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["path"])  # a subset's keys are places in this order
    for column in ("aggregate", "random1", "worst"):
        given = np.array([dataset.classes.index(rows[int(key)][column]) for key in dataset.keys(ids)])
        wrong = given != dataset.labels.given[ids]
        pairs = [(ours(features, given, wrong), cleanlab(features, given, wrong)) for _ in range(2)]
        mine, theirs = (min(side, key=lambda result: result["seconds"]) for side in zip(*pairs, strict=True))
        ratios = {
            "missed_ap": (1 - mine["ap"]) / (1 - theirs["ap"]),
            "speedup": theirs["seconds"] / mine["seconds"],
            "speedup_without_search": theirs["seconds_without_search"] / mine["seconds"],
        }
        results[column] = {"fastnoisy": mine, "cleanlab": theirs, **ratios}
    return results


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["cifar", "scale"])
    parser.add_argument("values", nargs=2)
    options = parser.parse_args()
    result = cifar(*map(Path, options.values)) if options.part == "cifar" else scale(*map(int, options.values))
    print(json.dumps({"machine": machine(), **result}, indent=1))


if __name__ == "__main__":
    main()
