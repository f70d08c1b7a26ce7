"""Which samples a run's score counts: none that it trained on, and none of a class that it does not know."""

import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, MANIFEST, SPLITS, renumbering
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
    """As places in the exam's classes."""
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
        own = self._record["classes"]
        current = [
            self.dataset.current_class(name) or self.dataset.current_class(_composed(name)) or name for name in own
        ]
        self.classes = list(dict.fromkeys(current))
        """The run's classes, after the merges that the data set has seen since."""
        self.merged_names = {
            old: new for old, new in zip(own, current, strict=True) if _composed(old) != _composed(new)
        }
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.merged = np.array([numbers[name] for name in current]) if len(self.classes) < len(own) else None
        """For each of the run's own classes, its place in `classes`. It is None if no two share one."""
        composed = {_composed(name): number for name, number in numbers.items()}
        self._renumbering = renumbering(
            [numbers.get(name, composed.get(_composed(name), ABSENT)) for name in self.dataset.classes]
        )

    def division(self, dataset: Dataset) -> Divided | None:
        """Return the data set as the run found and divided it, if this is the run's, perhaps with later changes."""
        record = self._record
        settings = record["settings"]
        version = settings.label_version or 0
        if version > len(read_history(dataset.folder)["versions"]):
            return None
        dataset = dataset if dataset.label_version == version else Dataset(dataset.folder, version)
        for size in [record["samples"]] if "samples" in record else _possible_sizes(dataset):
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
        """Where val has no label, it is what the run held out. Its own train split is what it trained on."""
        dataset = self.dataset
        seen = self._seen()
        members = dataset.split(split)
        if split == "val" and not len(dataset.labelled(split)) and seen:
            train = dataset.split("train")
            members = train[seen.was_held_out(dataset, train)]
        is_unlabelled = dataset.labels.unlabelled[members]
        is_junk = dataset.labels.junk[members]
        ids = members[~(is_unlabelled | is_junk)]
        if not len(ids):
            raise self._nothing_to_score(split)

        is_trained = seen.was_trained_on(dataset, ids) if seen else np.zeros(len(ids), bool)
        is_training_accuracy = split == "train" and not self._is_named and bool(is_trained.any())
        kept = ids[is_trained if is_training_accuracy else ~is_trained]
        if not len(kept):
            raise FastnoisyError(
                f"{self._folder.path} trained on all {len(ids)} images of {split} in {dataset.folder}, or on others "
                "of their groups, such as copies, so none is left to score. Choose another --split, or other --data."
            )
        labels = self.labels(kept)
        known = kept[labels.best(kept) != ABSENT]
        if not len(known):
            mistake = unknown("class", dataset.classes[dataset.labels.best(kept[:1])[0]], self.classes)
            raise FastnoisyError(f"The run knows no class of {split} in {dataset.folder}. {mistake}")
        trained = 0 if is_training_accuracy else int(is_trained.sum())
        left_out = {
            "trained": trained if seen else None,
            "unknown_class": len(kept) - len(known),
            "unlabelled": int(is_unlabelled.sum()),
            "junk": int(is_junk.sum()),
        }
        return Selection(known, labels, left_out, is_training_accuracy)

    def _nothing_to_score(self, split: str) -> FastnoisyError:
        dataset = self.dataset
        if samples := len(dataset.split(split)):
            return FastnoisyError(
                f"None of the {samples} samples of {split} in {dataset.folder} has a class. "
                "Choose --split or --data, or label them with `fastnoisy predict`."
            )
        others = ", ".join(name for name in SPLITS if len(dataset.split(name)))
        return FastnoisyError(f"{dataset.folder} has no {split} split, only {others}. Choose --split or --data.")

    def renumber(self, labels: np.ndarray) -> np.ndarray:
        """Return labels of the data set as places in `classes`, matched by name. Other classes become ABSENT."""
        return self._renumbering[labels]

    def labels(self, ids: np.ndarray) -> Labels:
        """Return the labels of `ids`, renumbered. A sample whose best label the run does not know has none."""
        labels = self.dataset.labels.only(ids)
        is_known = self.renumber(labels.best(ids)) != ABSENT
        labels.given[ids] = np.where(is_known, self.renumber(labels.given[ids]), ABSENT)
        labels.verified[ids] = self.renumber(labels.verified[ids])
        return labels


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _possible_sizes(dataset: Dataset) -> list[int]:
    """A run of format version 1 does not say how large its data set was, and an append of version 2 left no trace."""
    shard_ends = dataset.shard_starts[dataset.shard_starts > 0]
    return list(dict.fromkeys([*dataset.sizes, *shard_ends.tolist()]))


def own_dataset(folder: RunFolder, record: dict[str, Any]) -> Dataset:
    if not (locate(record["data"]) / MANIFEST).is_file():
        raise FastnoisyError(
            f"{folder.path} trained on {record['data']}, where there is no data set now. "
            "If it has moved, name its new place with --data."
        )
    return Dataset(record["data"])
