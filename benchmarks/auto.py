"""`auto` beside what a user would try in its place, on the same labels and seeds. It goes on where it stopped.

    python -m benchmarks.auto DATA OUT [--works NAME...] [--runs NAME...] [--seeds 3] [--first-row N] [--epochs N]

DATA holds the folders clothing, cifar10n and cifar100. Each work has these runs:

    auto      the defaults. `fastnoisy eval RUN --checkpoint teacher` scores its teacher with a linear head
    ce        cross-entropy on the given labels, with the verified ones in their place where there are any
    cleanlab  the same, without the samples that cleanlab flags from the teacher's features
    probe     logistic regression on the teacher's features and ce's labels, with its strength chosen on val
    clean     cross-entropy on the true labels, where they are known
    auto-clean  auto on those

Develop with a --first-row of 10,000 or more, so that no reported image is tuned on. It prints JSON.
"""

import argparse
import csv
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import fastnoisy
from benchmarks.common import machine
from fastnoisy.distributed.world import join_world
from fastnoisy.features import default_encoder, stored_features
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.files import read_json, write_json

_VAL = 500
_STRENGTHS = (1e-4, 1e-3, 1e-2, 1e-1)
RUNS = ("auto", "ce", "cleanlab", "probe", "clean", "auto-clean")


@dataclass(frozen=True)
class Row:
    path: Path
    split: str
    label: str
    verified: str = ""
    truth: str = ""


def read_rows(folder: Path) -> list[dict[str, str]]:
    with (folder / "labels.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def clothing(data: Path, first: int) -> list[Row]:
    folder = data / "clothing"
    return [Row(folder / row["path"], row["split"], row["label"], row["true_label"]) for row in read_rows(folder)]


def cifar(folder: Path, first: int, count: int, label_of: Callable[[int, dict[str, str]], str]) -> list[Row]:
    """Take `count` training images, the next ones as a clean val, and the test images."""
    rows = read_rows(folder)
    train = [row for row in rows if row["split"] == "train"][first : first + count + _VAL]
    clean = [*((row, "val") for row in train[count:]), *((row, "test") for row in rows if row["split"] == "test")]
    return [
        *(Row(folder / r["path"], "train", label_of(n, r), truth=r["original"]) for n, r in enumerate(train[:count])),
        *(Row(folder / row["path"], split, "", row["original"]) for row, split in clean),
    ]


def worst(data: Path, first: int, count: int = 5000, labelled: int = 5000) -> list[Row]:
    return cifar(data / "cifar10n", first, count, lambda number, row: row["worst"] if number < labelled else "")


def mostly_unlabelled(data: Path, first: int) -> list[Row]:
    return worst(data, first, count=10_000, labelled=1000)


def labelled_only(data: Path, first: int) -> list[Row]:
    return [row for row in mostly_unlabelled(data, first) if row.label or row.verified]


def look_alikes_and_junk(data: Path, first: int, count: int = 10_000) -> list[Row]:
    """40% of the labels name another class of the superclass, and a fifth of all rows are CIFAR-10's images."""
    rng = np.random.default_rng(0)
    superclass = {row["original"]: row["superclass"] for row in read_rows(data / "cifar100")}

    def label_of(_: int, row: dict[str, str]) -> str:
        others = sorted(
            name for name in superclass if superclass[name] == row["superclass"] and name != row["original"]
        )
        return str(rng.choice(others)) if rng.random() < 0.4 else row["original"]

    rows = cifar(data / "cifar100", first, count, label_of)
    junk = read_rows(data / "cifar10n")[first : first + count // 4]
    return rows + [Row(data / "cifar10n" / row["path"], "train", str(rng.choice(sorted(superclass)))) for row in junk]


_SMALL = {"model": "resnet18", "image_size": 64, "epochs": 8}
WORKS: dict[str, tuple[Callable[[Path, int], list[Row]], dict[str, Any]]] = {
    "clothing-128": (clothing, {"image_size": 128}),
    "clothing-224": (clothing, {"image_size": 224}),
    "worst": (worst, _SMALL),
    "cifar100": (look_alikes_and_junk, _SMALL),
    "cifar100-half": (partial(look_alikes_and_junk, count=5000), _SMALL),
    "unlabelled": (mostly_unlabelled, _SMALL),
    "labelled-only": (labelled_only, _SMALL),
    "scratch": (worst, {"model": "small_cnn", "pretrained": False, "image_size": 32, "eval_crop": 0.94, "epochs": 20}),
}


def sharded(rows: list[Row], folder: Path) -> Path:
    if not (folder / "data/manifest.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "root").exists():
            (folder / "root").symlink_to(folder.resolve().anchor)
        with (folder / "labels.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["path", "split", "label", "true_label"])
            table.writerows([f"root{row.path.resolve()}", row.split, row.label, row.verified] for row in rows)
        fastnoisy.shard(folder / "labels.csv", folder / "data", image_root=str(folder))
    return folder / "data"


def teacher_view(data: Path, split: str) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return a split's features, best labels and paths."""
    dataset, world = Dataset(data), join_world()
    ids = np.intersect1d(dataset.split(split), dataset.labels.with_any())
    features = stored_features(dataset, ids, default_encoder(dataset, world.device), world).read(ids)
    return features.astype(np.float32), dataset.labels.best()[ids], dataset.keys(ids)


def tuned_regression(data: Path) -> LogisticRegression:
    train, val = teacher_view(data, "train"), teacher_view(data, "val")
    fits = [LogisticRegression(C=strength, max_iter=300).fit(*train[:2]) for strength in _STRENGTHS]
    return max(fits, key=lambda fit: fit.score(*val[:2]))


def without_flagged(rows: list[Row], data: Path) -> list[Row]:
    from cleanlab.filter import find_label_issues

    features, labels, keys = teacher_view(data, "train")
    probabilities = cross_val_predict(tuned_regression(data), features, labels, method="predict_proba")
    flagged = {key for key, flag in zip(keys, find_label_issues(labels, probabilities, n_jobs=1), strict=True) if flag}
    return [row for row in rows if row.verified or f"root{row.path.resolve()}" not in flagged]


def run_one(name: str, rows: list[Row], folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    if name in ("clean", "auto-clean"):
        rows = [replace(row, label=row.truth) for row in rows if row.truth or row.split != "train"]
        data = sharded(rows, folder / "true-labels")
    elif name == "auto":
        data = sharded(rows, folder / "given-labels")
    else:
        rows = [replace(row, label=row.verified or row.label) for row in rows]
        data = sharded(rows, folder / "best-labels")
    if name == "probe":
        return {"accuracy": tuned_regression(data).score(*teacher_view(data, "test")[:2])}
    if name == "cleanlab":
        data = sharded(without_flagged(rows, data), folder / "filtered")
    run, started = folder / f"{name}-{options['seed']}", time.process_time()
    summary = fastnoisy.train(data, run, method="auto" if name.startswith("auto") else "ce", **options)
    result = {"cpu_seconds": time.process_time() - started, "images": summary["backbone_images"]}
    if "teacher" in summary:
        result["teacher_val_accuracy"] = summary["teacher"]["val_accuracy"]
    return result | {"accuracy": fastnoisy.eval(run)["accuracy"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-row", type=int, default=0)
    parser.add_argument("--epochs", type=int, help="for all runs, in place of each work's own")
    flags = parser.parse_args()
    results: dict[str, Any] = {"machine": machine()}
    for work in flags.works:
        make_rows, options = WORKS[work]
        rows = make_rows(flags.data, flags.first_row)
        folder = flags.out / f"{work}-{flags.first_row}"
        if flags.epochs:
            options = options | {"epochs": flags.epochs}
            folder = folder.with_name(f"{folder.name}-{flags.epochs}-epochs")
        knows_truth = any(row.truth for row in rows)
        for name in (name for name in flags.runs if knows_truth or name not in ("clean", "auto-clean")):
            files = [folder / f"{name}-{seed}.json" for seed in range(1 if name == "probe" else flags.seeds)]
            for seed, file in enumerate(files):
                if not file.exists():
                    write_json(file, run_one(name, rows, folder, options | {"seed": seed}))
            runs = [read_json(file) for file in files]
            results[f"{work} {name}"] = {"mean": statistics.mean(run["accuracy"] for run in runs), "runs": runs}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
