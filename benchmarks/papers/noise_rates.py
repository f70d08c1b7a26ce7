"""The noise rate that a pretrained backbone's posterior gives before the first step, with no verified labels."""

import csv
from pathlib import Path

import numpy as np

from benchmarks.papers.runs import Data, Workspace
from fastnoisy.distributed.world import join_world
from fastnoisy.features import Encoder, stored_features
from fastnoisy.methods.noise_rate import posterior_rate
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.oracle import oracle_labels
from fastnoisy.storage.files import read_json, write_json

# Each with the backbone and the image size of a full run, and of a reduced one.
_CASES = [
    (Data("clothing"), ("resnet50", 224), ("resnet50", 128)),
    (Data("cifar10n", 5000, 1000), ("resnet50", 224), ("resnet18", 64)),
    (Data("fashion", 4000, 500, "symmetric:0.5"), ("resnet50", 224), ("resnet18", 64)),
]


def measure(workspace: Workspace, answers: Path, size: str, *, runs: bool) -> dict[str, dict[str, float] | None]:
    """Return each case's percentages, or None where it has not been run. The tiny size downloads no weights."""
    found = {}
    for data, full, reduced in _CASES:
        model, side = full if size == "full" else reduced
        path = workspace.out / data.name / f"noise-rate-{model}-{side}.json"
        has_truth = data.source != "clothing" or answers.is_file()
        if runs and size != "tiny" and workspace.has_source(data) and has_truth and not path.is_file():
            dataset = Dataset(workspace.sharded(data))
            write_json(path, _rates(dataset, Encoder(model, side), answers if data.source == "clothing" else None))
        found[f"{data.source}: {model} at {side} px"] = read_json(path) if path.is_file() else None
    return found


def _rates(dataset: Dataset, encoder: Encoder, answers: Path | None) -> dict[str, float]:
    labels = dataset.labels.only(dataset.split("train")).without_verified()
    ids = labels.with_given()
    features = stored_features(dataset, ids, encoder, join_world()).tensor(ids).float()
    truth = oracle_labels(dataset)[ids] if answers is None else _read_answers(dataset, ids, answers)
    return {
        "estimated noise": 100 * float(posterior_rate(features, ids, labels, len(dataset.classes))),
        "true noise": 100 * float((labels.given[ids] != truth).mean()),
    }


def _read_answers(dataset: Dataset, ids: np.ndarray, answers: Path) -> np.ndarray:
    with answers.open(newline="") as file:
        names = {row["path"]: row["true_label"] for row in csv.DictReader(file)}
    return np.array([dataset.classes.index(names[key]) for key in dataset.keys(ids)])
