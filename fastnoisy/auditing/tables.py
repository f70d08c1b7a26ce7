"""An audit's two CSV files."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path

import numpy as np

from fastnoisy.auditing.findings import Findings, kinds_in
from fastnoisy.auditing.near_duplicates import Duplicates
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import SPLITS
from fastnoisy.storage.csv_writing import write_rows

_ROWS_AT_ONCE = 100_000
"""As Python objects, a row takes about 400 bytes."""


def write_issues(path: Path, dataset: Dataset, findings: Findings) -> None:
    """Write the split's samples, the most suspect first. One that has only a verified label needs some trouble."""
    labels = dataset.labels
    is_listed = findings.is_judged | labels.unlabelled | (findings.kinds != 0)
    ids = np.flatnonzero(findings.is_audited & is_listed)
    ids = ids[np.argsort(-findings.error[ids], kind="stable")]
    kinds = {bits: " ".join(kinds_in(bits)) for bits in np.unique(findings.kinds).tolist()}

    def columns(ids: np.ndarray) -> dict:
        return {
            "path": dataset.keys(ids),
            "given_label": findings.names[findings.given[ids]],
            "suggested_label": findings.names[findings.suggested[ids]],
            "error_probability": findings.error[ids].astype(float).round(6).tolist(),
            "flagged": np.where(findings.flagged[ids], "true", "false").tolist(),
            "junk_probability": findings.junk[ids].astype(float).round(6).tolist(),
            "issues": [kinds[bits] for bits in findings.kinds[ids].tolist()],
        }

    _write(path, ids, columns)


def write_duplicates(path: Path, dataset: Dataset, findings: Findings, duplicates: Duplicates) -> None:
    splits = np.array(SPLITS, object)

    def columns(rows: np.ndarray) -> dict:
        first, second = duplicates.pairs[rows].T
        return {
            "path": dataset.keys(first),
            "label": findings.names[findings.label[first]],
            "other_path": dataset.keys(second),
            "other_label": findings.names[findings.label[second]],
            "similarity": duplicates.similarity[rows].round(4).tolist(),
            "split": splits[findings.split[first]],
            "other_split": splits[findings.split[second]],
            "group": duplicates.groups[first].tolist(),
        }

    _write(path, np.arange(len(duplicates.pairs)), columns)


def _write(path: Path, rows: np.ndarray, columns_of: Callable[[np.ndarray], dict]) -> None:
    blocks = (columns_of(rows[start : start + _ROWS_AT_ONCE]) for start in range(0, len(rows), _ROWS_AT_ONCE))
    lines = chain.from_iterable(zip(*columns.values(), strict=True) for columns in blocks)
    with path.open("w", encoding="utf-8", newline="") as file:
        write_rows(file, list(columns_of(rows[:0])), lines)
