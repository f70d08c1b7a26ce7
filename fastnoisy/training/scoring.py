"""Which samples a run's score counts: none that it trained on, and none of a class that it does not know."""

import unicodedata
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, MANIFEST, SPLITS
from fastnoisy.shards.labels import Labels
from fastnoisy.shards.versions import read_history
from fastnoisy.storage.urls import PathLike, locate
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.seen import Divided, SeenImages
from fastnoisy.training.splits import choose_splits


@dataclass(frozen=True)
class Selection:
    ids: np.ndarray
    labels: Labels
    """In the run's class numbers."""
    left_out: dict[str, int | None]
    """Counts by reason. `trained` is None where an old run's images cannot be told."""
    is_training_accuracy: bool


class Exam:
    """A run, and the data set on which it is to be scored: its own, or the one at `data`."""

    def __init__(self, run: PathLike, data: PathLike | None = None) -> None:
        self._folder = RunFolder(run)
        self._is_named = data is not None
        self._record = self._folder.read_record()
        self.dataset = Dataset(data) if data is not None else own_dataset(self._folder, self._record)

    def division(self, dataset: Dataset) -> Divided | None:
        """Return the data set as the run found and divided it, if this is the run's, perhaps with later changes."""
        record = self._record
        settings = self._record["settings"]
        version = settings.label_version or 0
        if version > len(read_history(dataset.folder)["versions"]):
            return None
        dataset = dataset if dataset.label_version == version else Dataset(dataset.folder, version)
        for size in [record["samples"]] if "samples" in record else dataset.sizes:
            for earlier in dataset.before_appends(size, record["classes"]):
                if earlier.fingerprint() == record["fingerprint"]:
                    return Divided(earlier, choose_splits(earlier, settings, record["format_version"]))
        return None

    def _seen(self) -> SeenImages | None:
        """A run from before format version 3 has no list of its images, so its data set must show them."""
        if recorded := self._folder.seen(self._record):
            return recorded
        if divided := self.division(self.dataset):
            return divided
        if not self._is_named:
            raise FastnoisyError(
                f"{self.dataset.folder} is no longer the data set that {self._folder.path} trained on, and a run of "
                "its release has no list of its images. Name with --data its data set, or one that it has never seen."
            )
        has_own = (locate(self._record["data"]) / MANIFEST).is_file()
        return self.division(Dataset(self._record["data"])) if has_own else None

    def select(self, split: str) -> Selection:
        """Where there is no val split, val is what the run held out. Its own train split is what it trained on."""
        dataset = self.dataset
        seen = self._seen()
        ids = dataset.split(split)
        if split == "val" and not len(ids) and seen:
            train = dataset.split("train")
            ids = train[seen.was_held_out(dataset, train)]
        if not len(ids):
            others = ", ".join(name for name in SPLITS if len(dataset.split(name)))
            raise FastnoisyError(f"{dataset.folder} has no {split} split, only {others}. Choose --split or --data.")

        is_trained = seen.was_trained_on(dataset, ids) if seen else np.zeros(len(ids), bool)
        is_training_accuracy = split == "train" and not self._is_named and bool(is_trained.any())
        kept = ids[is_trained if is_training_accuracy else ~is_trained]
        if not len(kept):
            raise FastnoisyError(
                f"{self._folder.path} trained on all {len(ids)} images of {split} in {dataset.folder}, or on copies "
                "of them, so none is left to score. Choose another --split, or other --data."
            )
        labels = self.labels(kept)
        known = kept[labels.best()[kept] != ABSENT]
        if not len(known):
            mistake = unknown("class", dataset.classes[dataset.labels.best()[kept[0]]], self._record["classes"])
            raise FastnoisyError(f"The run knows no class of {split} in {dataset.folder}. {mistake}")
        trained = 0 if is_training_accuracy else int(is_trained.sum())
        left_out = {"trained": trained if seen else None, "unknown_class": len(kept) - len(known)}
        return Selection(known, labels, left_out, is_training_accuracy)

    def labels(self, ids: np.ndarray) -> Labels:
        """Return the labels of `ids` in the run's class numbers, matched by name. Other classes become ABSENT."""
        numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(self._record["classes"])}
        numbers |= {name: number for number, name in enumerate(self._record["classes"])}
        found = [
            numbers.get(name, numbers.get(unicodedata.normalize("NFC", name), ABSENT)) for name in self.dataset.classes
        ]
        table, labels = np.array([*found, ABSENT], np.int32), self.dataset.labels.only(ids)  # ABSENT indexes the last
        given = np.where(table[labels.best()] == ABSENT, ABSENT, table[labels.given])
        return replace(labels, given=given, verified=table[labels.verified])


def own_dataset(folder: RunFolder, record: dict[str, Any]) -> Dataset:
    if not (locate(record["data"]) / MANIFEST).is_file():
        raise FastnoisyError(
            f"{folder.path} trained on {record['data']}, where there is no data set now. "
            "If it has moved, name its new place with --data."
        )
    return Dataset(record["data"])
