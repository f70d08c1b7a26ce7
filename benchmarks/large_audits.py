"""The audit on large jobs: its cost on random clusters, and what its short cuts lose on real features. It prints JSON.

    python -m benchmarks.large_audits cost SAMPLES CLASSES SCRATCH [--width 384]
    python -m benchmarks.large_audits accuracy CIFAR10N CIFAR100 SCRATCH [--cases NAME...]

`cost` writes fp16 features to a file in SCRATCH, ranks the labels and seeks near-duplicates. 30% of the labels are
wrong at random, and one sample in a thousand has a twin with a cosine of about 0.98. Times are CPU seconds. Memory is
the largest resident set, and the file is mapped some rows at a time, so that its cached pages are not counted.

`accuracy` runs cases of benchmarks.posterior as they are, and with each path that only large jobs take forced on them.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from sklearn.metrics import average_precision_score, f1_score

from benchmarks.common import machine
from benchmarks.posterior import Case, cases
from fastnoisy.auditing.matrices import matrix_parts
from fastnoisy.auditing.near_duplicates import find_near_duplicates, group_duplicates
from fastnoisy.auditing.ranking import Ranking, rank_labels
from fastnoisy.auditing.sketches import sketch_samples
from fastnoisy.distributed.devices import peak_memory
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

_NOISE_RATE = 0.3
_TWIN_EVERY = 1000
_TWIN_NOISE = 0.2
_ROWS_AT_ONCE = 10_000
_ROWS_FOR_EACH_MAP = 250_000

_SUBSET = {"posterior.folds._FITTED": 5000}
_DISTRICTS = {"posterior.model._DISTRICTS_FROM": 0}
_SPARSE = {"models.confusion.EXACT_UP_TO": 0}
_SHORTLIST = {"posterior.rounds._SHORTLIST_ABOVE": 0}
_ONE_ROUND = {"posterior.selection._MOST_LOGITS": 0}
_PATHS: dict[str, dict[str, int]] = {
    "plain": {},
    "half fitted": _SUBSET,
    "districts": _DISTRICTS,
    "sparse counts": _SPARSE,
    "shortlist": _SHORTLIST,
    "one round": _ONE_ROUND,
    "all for many classes": _SPARSE | _SHORTLIST | _ONE_ROUND,
}


def write_clusters(file: Path, truth: np.ndarray, classes: int, width: int) -> None:
    """Few classes overlap a little, as real ones do. Many are well separated."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(classes, width, generator=generator) * (0.15 if classes < 100 else 0.6) * (384 / width) ** 0.5
    with file.open("wb") as out:
        np.lib.format.write_array_header_1_0(
            out, {"descr": "<f2", "fortran_order": False, "shape": (len(truth), width)}
        )
        for labels in torch.from_numpy(truth).split(_ROWS_AT_ONCE):
            rows = torch.randn(len(labels), width, generator=generator).add_(centres[labels])
            twins = rows[1::_TWIN_EVERY]
            twins.normal_(std=_TWIN_NOISE, generator=generator).add_(rows[:-1:_TWIN_EVERY])
            out.write(rows.half().numpy().data)


def detection(ranking: Ranking, is_wrong: np.ndarray) -> dict[str, float]:
    is_wrong = is_wrong[ranking.ids]
    return {
        "ap": average_precision_score(is_wrong, ranking.error_probability),
        "f1": f1_score(is_wrong, ranking.flagged),
        "noise": ranking.noise_rate,
        "true_noise": is_wrong.mean(),
    }


def cost(samples: int, classes: int, width: int, file: Path) -> dict[str, Any]:
    generator = np.random.default_rng(0)
    truth = generator.integers(classes, size=samples, dtype=np.int32)
    truth[1::_TWIN_EVERY] = truth[:-1:_TWIN_EVERY]
    is_wrong = generator.random(samples) < _NOISE_RATE
    given = (truth + is_wrong * generator.integers(1, classes, samples, np.int32)) % classes
    write_clusters(file, truth, classes, width)
    ids = np.arange(samples)
    labels = Labels(given, np.full_like(given, ABSENT), read_copies=lambda: ids)

    def parts(wanted: np.ndarray) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        for near in np.split(wanted, np.flatnonzero(np.diff(wanted // _ROWS_FOR_EACH_MAP)) + 1):
            yield from matrix_parts(np.load(file, mmap_mode="r"), near)

    started = time.process_time()
    ranking = rank_labels(parts, labels, classes)
    ranked = time.process_time()
    ranking_memory = peak_memory(torch.device("cpu"))
    sketches = sketch_samples(parts, ids, samples)
    pairs = group_duplicates(ids, ids, *find_near_duplicates(sketches, ids), np.ones(samples, bool)).pairs
    is_twin = (pairs[:, 0] % _TWIN_EVERY == 0) & (pairs[:, 1] == pairs[:, 0] + 1)
    figures = {
        "ranking_seconds": ranked - started,
        "duplicate_seconds": time.process_time() - ranked,
        "ranking_gb": ranking_memory / 1e9,
        "peak_gb": peak_memory(torch.device("cpu")) / 1e9,
        "twins_found": is_twin.sum() / len(ids[1::_TWIN_EVERY]),
        "other_pairs": (~is_twin).sum(),
    }
    del sketches
    return figures | detection(ranking, is_wrong)


def accuracy(case: Case, constants: dict[str, int]) -> dict[str, float]:
    with ExitStack() as stack:
        for name, value in constants.items():
            stack.enter_context(patch(f"fastnoisy.{name}", value))
        return detection(case.rank(case.labels()), case.given != case.truth)


def report(about: dict[str, Any], figures: dict[str, float]) -> None:
    print(json.dumps(about | {name: round(float(value), 4) for name, value in figures.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    of_cost = parts.add_parser("cost")
    of_cost.add_argument("samples", type=int)
    of_cost.add_argument("classes", type=int)
    of_cost.add_argument("scratch", type=Path)
    of_cost.add_argument("--width", type=int, default=384)
    of_accuracy = parts.add_parser("accuracy")
    for name in ("cifar10n", "cifar100", "scratch"):
        of_accuracy.add_argument(name, type=Path)
    of_accuracy.add_argument("--cases", nargs="+", default=["cifar100", "worst"])
    options = parser.parse_args()
    print(json.dumps({"machine": machine()}))
    if options.part == "cost":
        size = {name: getattr(options, name) for name in ("samples", "classes", "width")}
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            report(size, cost(**size, file=Path(folder) / "features.npy"))
        return
    for name in options.cases:
        case = cases(options)[name]()
        for path, constants in _PATHS.items():
            report({"case": name, "path": path}, accuracy(case, constants))


if __name__ == "__main__":
    main()
