"""One row of a table: its data, its run and its figures. Whatever is on disk already is not made again."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fastnoisy
from benchmarks.common import epoch_lines, machine, write_subset
from benchmarks.grid import folder_name
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, MANIFEST
from fastnoisy.shards.oracle import oracle_labels
from fastnoisy.shards.sources.listing import Columns
from fastnoisy.storage.files import read_json, write_json

_COLUMNS = {
    "cifar10": Columns("original", None, None),
    "cifar10n": Columns("worst", None, "original"),
    "cifar100": Columns("original", None, None),
    "fashion": Columns(None, None, None),
}


@dataclass(frozen=True)
class Data:
    """A source's first `train` images, the next `val` with their true labels, and its test images."""

    source: str
    train: int | None = None
    """If unset, the whole source with its own splits."""
    val: int = 0
    noise: str | None = None
    verified: float = 0.0

    @property
    def subset(self) -> str:
        return f"{self.source}-{self.train}-{self.val}" if self.train else self.source

    @property
    def name(self) -> str:
        return folder_name(f"{self.subset} {self.noise or 'given'} verified {self.verified:g}")


@dataclass(frozen=True)
class Row:
    name: str
    data: Data
    options: dict[str, Any]
    """Those of `fastnoisy.train`."""
    paper: dict[str, float] = field(default_factory=dict)
    """The paper's values of some of the figures."""
    continues: "Row | None" = None
    """The row from whose weights this one starts."""


class Workspace:
    """Keeps a folder for each data set, with its runs and a file of figures for each finished one."""

    def __init__(self, sources: dict[str, Path], out: Path) -> None:
        self.sources = sources
        self.out = out

    def has_source(self, data: Data) -> bool:
        return self.sources[data.source].exists()

    def figures(self, row: Row) -> dict[str, Any] | None:
        """Return None unless the row has finished with its present options."""
        path = self._figures_file(row)
        saved = read_json(path) if path.is_file() else {}
        return saved if saved.get("options") == json.loads(json.dumps(row.options)) else None

    def finish(self, row: Row) -> None:
        if self.figures(row) is not None:
            return
        options = row.options
        if row.continues is not None:
            self.finish(row.continues)
            options = options | {"init": self._run(row.continues)}
        data = self.sharded(row.data)
        started = time.process_time()
        summary = fastnoisy.train(data, self._run(row), **options)
        figures = _score(self._run(row), data, uses_verified=summary["labels_used"]["verified"] > 0)
        about = {"options": row.options, "cpu_seconds": time.process_time() - started, "machine": machine()}
        write_json(self._figures_file(row), figures | about)

    def _run(self, row: Row) -> Path:
        return self.out / row.data.name / folder_name(row.name)

    def _figures_file(self, row: Row) -> Path:
        return Path(f"{self._run(row)}.json")

    def sharded(self, data: Data) -> Path:
        folder = self.out / data.name / "data"
        if (folder / MANIFEST).is_file():
            return folder
        source = self.sources[data.source]
        if data.train is None:
            fastnoisy.shard(source, folder)
            return folder
        table = write_subset(source, _COLUMNS[data.source], data.train, data.val, self.out / "subsets" / data.subset)
        fastnoisy.shard(table, folder, oracle_column="truth", noise=data.noise, verified_fraction=data.verified)
        return folder


def _score(run: Path, data: Path, *, uses_verified: bool) -> dict[str, float]:
    """Return percentages: the test accuracy at the best and the last epoch, and what else the run has."""
    epochs = epoch_lines(run)
    best = fastnoisy.eval(run)
    last = best if best["epoch"] == len(epochs) else fastnoisy.eval(run, checkpoint="last")
    shares = {
        "best": best["accuracy"],
        "last": last["accuracy"],
        "expert": best.get("with_given_label", {}).get("accuracy"),
        "estimated noise": epochs[-1].get("noise_rate"),
        "true noise": _true_noise(Dataset(data), uses_verified),
    }
    return {name: 100 * share for name, share in shares.items() if share is not None}


def _true_noise(dataset: Dataset, uses_verified: bool) -> float | None:
    """Return the share of wrong labels among those that a method trains on, if the true ones are known."""
    ids = dataset.split("train")
    truth = oracle_labels(dataset)[ids]
    labels = dataset.labels.best() if uses_verified else dataset.labels.given
    return None if (truth == ABSENT).any() else float((labels[ids] != truth).mean())
