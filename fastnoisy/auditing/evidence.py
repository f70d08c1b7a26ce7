"""What an audit judges the labels by: an encoder's features, or the user's own features or probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from fastnoisy.auditing.array_files import read_arrays
from fastnoisy.auditing.decisions import find_samples
from fastnoisy.auditing.label_issues import check_features, check_probabilities
from fastnoisy.auditing.matrices import matrix_parts
from fastnoisy.auditing.ranking import Parts
from fastnoisy.auditing.sketches import sketch_samples
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards import versions
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, QUARANTINE, SPLITS
from fastnoisy.storage.files import read_json_lines
from fastnoisy.storage.urls import Place

_ROWS_FOR_ORDER = 5000
_SHUFFLES = 30
_LEAST_DEVIATIONS = 4
"""How far the rows' agreement with the labels must be above that of shuffled labels, in standard deviations."""


@dataclass(frozen=True)
class Evidence:
    name: str
    ids: np.ndarray
    """The samples that it covers, sorted."""
    parts: Parts
    probabilities: np.ndarray | None = None
    """A row for each of `ids`, where the evidence is a classifier's output."""


def ids_in_splits(dataset: Dataset) -> np.ndarray:
    return np.sort(np.concatenate([dataset.split(name) for name in SPLITS]))


def evidence_from_file(dataset: Dataset, split: str, file: Place, content: str) -> Evidence:
    """`content` is "features" or "probabilities". The file must cover the split's given labels, and may cover more."""
    matrix, paths, column_names = read_arrays(file, content)
    if matrix.ndim != 2 or not matrix.size:
        raise FastnoisyError(f"{file} must hold a matrix with a row for each sample, but its shape is {matrix.shape}.")
    named = _ids_by_order(dataset, split, len(matrix), file) if paths is None else _ids_by_path(dataset, paths, file)
    check = check_features if content == "features" else check_probabilities
    matrix = check(matrix, len(named), name=str(file))

    needed = np.intersect1d(dataset.split(split), dataset.labels.with_given())
    if len(missing := np.setdiff1d(needed, named)):
        raise FastnoisyError(
            f"{file} has no row for {len(missing):,} samples of the {split} split, such as "
            f"{dataset.keys(missing[:1])[0]!r}. Give it a row for each."
        )
    ids, _, rows = np.intersect1d(ids_in_splits(dataset), named, return_indices=True)
    if content == "probabilities":
        matrix = _by_current_class(dataset, matrix[rows], column_names, file)
        rows = np.arange(len(ids))

    def parts(wanted: np.ndarray) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        return matrix_parts(matrix, wanted, rows[np.searchsorted(ids, wanted)])

    if paths is None and not _follows_labels(parts, needed, dataset.labels.given):
        raise FastnoisyError(
            f"The rows of {file} have nothing to do with the labels, so they are probably in another order than "
            f"fastnoisy.Dataset(DATA, {split!r}). {_name_the_rows(file)}"
        )
    return Evidence(f"the {content} in {file.name}", ids, parts, matrix if content == "probabilities" else None)


def _name_the_rows(file: Place) -> str:
    if file.name.casefold().endswith(".npz"):
        return "Name each row's image in an array `paths`."
    return f"Name each row's image on a line of {file.name.rpartition('.')[0]}.txt, in the same folder."


def _ids_by_path(dataset: Dataset, paths: list[str], file: Place) -> np.ndarray:
    """An image that sharding has put in quarantine is ABSENT. Any other path must be a sample's."""
    ids = find_samples(dataset, paths)
    strangers = [paths[row] for row in np.flatnonzero(ids == ABSENT)]
    unusable = {line["path"] for line in read_json_lines(dataset.folder / QUARANTINE)} if strangers else set()
    if strangers := [path for path in strangers if path not in unusable]:
        raise FastnoisyError(
            f"{len(strangers):,} paths in {file} are not in {dataset.folder}, such as {strangers[0]!r}. "
            f"Write them as the data set does, such as {dataset.keys([0])[0]!r}, or leave those rows out."
        )
    if len(repeated := np.flatnonzero(np.bincount(ids[ids != ABSENT], minlength=1) > 1)):
        raise FastnoisyError(f"{file} has several rows for {dataset.keys(repeated[:1])[0]!r}. Keep one.")
    return ids


def _back_in_time(dataset: Dataset) -> Iterator[Dataset]:
    """Yield the data set and its earlier label versions. A file is still good after a review has dropped samples."""
    yield dataset
    for version in reversed(versions.lineage(dataset.folder, dataset.label_version)):
        yield Dataset(dataset.folder, version["parent"])


def _ids_by_order(dataset: Dataset, split: str, rows: int, file: Place) -> np.ndarray:
    for earlier in _back_in_time(dataset):
        for ids in (earlier.split(split), earlier.labelled(split), ids_in_splits(earlier)):
            if len(ids) == rows:
                return ids
    raise FastnoisyError(
        f"{file} has {rows:,} rows, but the {split} split has {len(dataset.split(split)):,} samples. "
        f"{_name_the_rows(file)}"
    )


def _by_current_class(dataset: Dataset, matrix: np.ndarray, names: list[str] | None, file: Place) -> np.ndarray:
    """Return the probabilities with a column for each of today's classes. Merged classes add up."""
    if names is None:
        fitting = (earlier.classes for earlier in _back_in_time(dataset) if len(earlier.classes) == matrix.shape[1])
        names = next(fitting, dataset.classes)
    if len(names) != matrix.shape[1]:
        raise FastnoisyError(f"{file} needs a column for each of {len(names):,} classes, but has {matrix.shape[1]:,}.")
    if names == dataset.classes:
        return matrix
    numbers = {name: number for number, name in enumerate(dataset.classes)}
    result = np.zeros((len(matrix), len(numbers)), np.float32)
    has_column = np.zeros(len(numbers), bool)
    for column, name in enumerate(names):
        if (current := dataset.current_class(name)) is not None:
            result[:, numbers[current]] += matrix[:, column]
            has_column[numbers[current]] = True
        elif not any(name in earlier.classes for earlier in _back_in_time(dataset)):
            raise FastnoisyError(f"{file}: {unknown('class', name, numbers)}")
    given = dataset.labels.given[dataset.labels.with_given()]
    if len(lacking := given[~has_column[given]]):
        raise FastnoisyError(f"{file} has no column for the class {dataset.classes[lacking[0]]!r}. Give it one.")
    result += np.finfo(np.float32).eps  # a row may have had all its weight on a class that is gone
    return result / result.sum(1, keepdims=True)


def _follows_labels(parts: Parts, ids: np.ndarray, labels: np.ndarray) -> bool:
    """A permutation test: the rows of one class must be more alike than they are under shuffled labels."""
    ids = ids[np.argsort(labels[ids], kind="stable")]
    starts = np.flatnonzero(np.diff(labels[ids], prepend=ABSENT))
    if len(starts) < 2:
        return True
    rank_in_class = np.arange(len(ids)) - np.repeat(starts, np.diff(starts, append=len(ids)))
    ids = ids[rank_in_class < max(4, _ROWS_FOR_ORDER // len(starts))]
    starts = np.flatnonzero(np.diff(labels[ids], prepend=ABSENT))
    sizes = np.diff(starts, append=len(ids))
    rows = sketch_samples(parts, np.sort(ids), len(labels))[ids].astype(np.float32)

    def spread_of_classes(rows: np.ndarray) -> float:
        return float((np.square(np.add.reduceat(rows, starts)).sum(1) / sizes).sum())

    generator = np.random.default_rng(0)
    by_chance = [spread_of_classes(generator.permutation(rows)) for _ in range(_SHUFFLES)]
    return bool(spread_of_classes(rows) > np.mean(by_chance) + _LEAST_DEVIATIONS * np.std(by_chance))
