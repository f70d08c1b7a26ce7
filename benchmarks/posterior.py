"""The label posterior beside tuned cleanlab, on the same DINOv2-S features. It prints a line of JSON for each case.

    python -m benchmarks.posterior CIFAR10N CIFAR100 CLOTHING ANSWERS SCRATCH [--cases NAME...] [--no-cleanlab]

The first three are the sets' labels.csv, and ANSWERS has the clothing photos' true labels. CIFAR cases take the first
10,000 rows, at 112 px. Features come from the feature store, so they are computed once. Times are CPU seconds.

    right       the share of the images in a class whose likeliest class is the true one
    noise       the estimated share of wrong labels, beside true_noise
    ap, f1      of finding the wrong labels, junk included
    missed_ap   1 - ap, as a share of cleanlab's
    junk        the mean junk probability; junk_auroc is of finding the junk

cleanlab gets five-fold predictions of the logistic regression whose strength gives the best held-out likelihood.
"""

import argparse
import csv
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, log_loss, roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler

import fastnoisy
from benchmarks.common import machine
from fastnoisy.auditing.ranking import Ranking, rank_labels
from fastnoisy.distributed.world import join_world
from fastnoisy.features import Encoder, stored_features
from fastnoisy.posterior import Samples, fit_label_model
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, MANIFEST
from fastnoisy.shards.labels import Labels

JUNK = -2
"""The true label of an image that is in no class."""
_ENCODER = "vit_small_patch14_dinov2.lvd142m"
_ROWS = 10_000
_STRENGTHS = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
_REVIEW_BATCHES = (50, 50, 50, 50)


@dataclass(frozen=True)
class Case:
    features: np.ndarray
    truth: np.ndarray
    given: np.ndarray
    verified: np.ndarray | None = None

    def rows(self, chosen: np.ndarray | slice) -> "Case":
        verified = None if self.verified is None else self.verified[chosen]
        return Case(self.features[chosen], self.truth[chosen], self.given[chosen], verified)

    def with_junk(self, features: np.ndarray) -> "Case":
        """Add images under random labels, until they are a fifth of all."""
        count = len(self.truth) // 4
        return Case(
            np.concatenate([self.features, features[:count]]),
            np.append(self.truth, np.full(count, JUNK)),
            np.append(self.given, np.random.default_rng(0).integers(self.truth.max() + 1, size=count)),
        )

    def labels(self) -> Labels:
        verified = np.full(len(self.given), ABSENT) if self.verified is None else self.verified
        return Labels(self.given, verified, unlabelled=(self.given == ABSENT) & (verified == ABSENT))

    def rank(self, labels: Labels) -> Ranking:
        return rank_labels(lambda ids: [(ids, torch.from_numpy(self.features[ids]))], labels, self.truth.max() + 1)

    def likeliest(self, labels: Labels) -> np.ndarray:
        samples = Samples.of(torch.from_numpy(self.features), np.arange(len(self.truth)), labels)
        return fit_label_model(samples, self.truth.max() + 1).posterior(samples).likeliest().numpy()


@cache
def read_columns(table: Path, rows: int | None = None) -> dict[str, np.ndarray]:
    with table.open(newline="") as file:
        records = list(csv.DictReader(file))[:rows]
    return {name: np.array([record[name] for record in records]) for name in records[0]}


@cache
def read_features(table: Path, rows: int, size: int, scratch: Path) -> np.ndarray:
    """Return the features of a table's first rows, in its order."""
    paths = read_columns(table, rows)["path"]
    folder = scratch / f"{table.parent.name}-{rows}"
    if not (folder / "data" / MANIFEST).exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "images").unlink(missing_ok=True)
        (folder / "images").symlink_to(table.parent.resolve())
        with (folder / "labels.csv").open("w", newline="") as file:
            lines = [(f"images/{path}", row % 2) for row, path in enumerate(paths)]  # features need no real label
            csv.writer(file).writerows([("path", "label"), *lines])
        fastnoisy.shard(folder / "labels.csv", folder / "data", workers=1)
    dataset = Dataset(folder / "data")
    id_of = {key: number for number, key in enumerate(dataset.keys())}
    features = stored_features(dataset, np.arange(len(dataset)), Encoder(_ENCODER, size), join_world())
    return features.read(np.array([id_of[f"images/{path}"] for path in paths])).astype(np.float32)


def numbered(names: np.ndarray, all_names: np.ndarray) -> np.ndarray:
    return np.where(names == "", ABSENT, np.searchsorted(np.unique(all_names), names))


def cases(options: argparse.Namespace) -> dict[str, Callable[[], Case]]:
    def cifar(table: Path, column: str, rows: int = _ROWS) -> Case:
        columns = read_columns(table, rows)
        truth, given = (numbered(columns[name], columns["original"]) for name in ("original", column))
        return Case(read_features(table, rows, 112, options.scratch), truth, given)

    def ten(column: str, rows: int = _ROWS) -> Case:
        return cifar(options.cifar10n, column).rows(slice(rows))

    def junk_for_ten() -> np.ndarray:
        is_vehicle = np.char.startswith(read_columns(options.cifar100, 2000)["superclass"], "vehicles")
        return cifar(options.cifar100, "original", 2000).features[~is_vehicle]

    def look_alikes() -> Case:
        case = cifar(options.cifar100, "original")
        groups = read_columns(options.cifar100, _ROWS)["superclass"]
        siblings = [np.setdiff1d(case.truth[groups == groups[case.truth == c][0]], c) for c in range(100)]
        rng = np.random.default_rng(0)
        return replace(case, given=np.array([rng.choice(siblings[c]) if rng.random() < 0.4 else c for c in case.truth]))

    def long_tail(column: str) -> Case:
        case = ten(column)
        return case.rows(np.random.default_rng(0).random(_ROWS) < 0.01 ** (case.truth / 9))

    def clothing() -> Case:
        columns = read_columns(options.clothing)
        answers = read_columns(options.answers)
        true_names = dict(zip(answers["path"], answers["true_label"], strict=True))
        names = np.array([true_names[path] for path in columns["path"]]), columns["label"], columns["true_label"]
        features = read_features(options.clothing, len(names[0]), 224, options.scratch)
        return Case(features, *(numbered(own, names[0]) for own in names)).rows(columns["split"] == "train")

    return {
        "worst": lambda: ten("worst"),
        "random1": lambda: ten("random1"),
        "aggregate": lambda: ten("aggregate"),
        "clean": lambda: ten("original"),
        "worst-5000": lambda: ten("worst", 5000),
        "worst-1000": lambda: ten("worst", 1000),
        "unlabelled": lambda: replace(ten("worst"), given=np.append(ten("worst", 1000).given, [ABSENT] * 9000)),
        "junk": lambda: ten("worst", 5000).with_junk(junk_for_ten()),
        "long-tail": lambda: long_tail("random1"),
        "long-tail-clean": lambda: long_tail("original"),
        "cifar100": look_alikes,
        "cifar100-clean": lambda: cifar(options.cifar100, "original"),
        "cifar100-junk": lambda: look_alikes().with_junk(ten("original").features),
        "clothing": clothing,
    }


def detection(wrong: np.ndarray, suspicion: np.ndarray, flagged: np.ndarray) -> dict[str, float]:
    if not wrong.any():
        return {"flagged": flagged.mean()}
    return {"flagged": flagged.mean(), "ap": average_precision_score(wrong, suspicion), "f1": f1_score(wrong, flagged)}


def ours(case: Case) -> dict[str, float]:
    started = time.process_time()
    ranking = case.rank(case.labels())
    figures = {"seconds": time.process_time() - started, "junk": ranking.junk_probability.mean()}
    if (is_junk := case.truth == JUNK).any():
        figures["junk_auroc"] = roc_auc_score(is_junk[ranking.ids], ranking.junk_probability)
    is_right = (case.likeliest(case.labels()) == case.truth)[~is_junk]
    recalls = np.bincount(case.truth[~is_junk], is_right) / np.bincount(case.truth[~is_junk])
    figures |= {"right": is_right.mean(), "lowest_recall": recalls.min()}

    has_label = case.given[ranking.ids] != ABSENT
    wrong = (case.given != case.truth)[ranking.ids][has_label]
    figures |= {"noise": ranking.noise_rate, "true_noise": wrong.mean()}
    return figures | detection(wrong, ranking.error_probability[has_label], ranking.flagged[has_label])


def cleanlab(case: Case) -> dict[str, float]:
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    case = case.rows(case.given != ABSENT)
    started = time.process_time()
    features = StandardScaler().fit_transform(case.features)
    models = [LogisticRegression(C=strength, max_iter=300) for strength in _STRENGTHS]
    fits = [cross_val_predict(model, features, case.given, cv=5, method="predict_proba") for model in models]
    best = min(fits, key=lambda probabilities: log_loss(case.given, probabilities))
    suspicion = 1 - get_label_quality_scores(case.given, best)
    flagged = find_label_issues(case.given, best, n_jobs=1)
    return {"seconds": time.process_time() - started} | detection(case.given != case.truth, suspicion, flagged)


def simulate_reviews(case: Case) -> dict[str, float]:
    """Review in the order of `review_value`, with a refit after each batch, and count the wrong targets."""
    labels = case.labels()
    before = (case.likeliest(labels) != case.truth).sum()
    for size in _REVIEW_BATCHES:
        ranking = case.rank(labels)
        reviewed = labels.reviewed.copy()
        reviewed[ranking.ids[np.argsort(-ranking.review_value, kind="stable")[:size]]] = True
        labels = replace(labels, verified=np.where(reviewed, case.truth, ABSENT), reviewed=reviewed)
    return {"wrong_before": before, "mended": before - (case.likeliest(labels) != case.truth).sum()}


def report(name: str, figures: dict[str, float]) -> None:
    print(json.dumps({"case": name} | {key: round(float(value), 4) for key, value in figures.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("cifar10n", "cifar100", "clothing", "answers", "scratch"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--no-cleanlab", action="store_true")
    options = parser.parse_args()
    makers = cases(options)
    print(json.dumps({"machine": machine()}))
    for name in options.cases or [*makers, "reviews"]:
        if name == "reviews":
            report(name, simulate_reviews(makers["worst-5000"]()))
            continue
        case = makers[name]()
        figures = ours(case)
        if not options.no_cleanlab:
            figures |= {f"cleanlab_{key}": value for key, value in cleanlab(case).items()}
            figures["speedup"] = figures["cleanlab_seconds"] / figures["seconds"]
            if "ap" in figures:
                figures["missed_ap"] = (1 - figures["ap"]) / (1 - figures["cleanlab_ap"])
        report(name, figures)


if __name__ == "__main__":
    main()
