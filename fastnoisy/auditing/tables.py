"""An audit's two CSV files."""

from pathlib import Path

import numpy as np

from fastnoisy.auditing.findings import Findings, kinds_in
from fastnoisy.auditing.near_duplicates import Duplicates
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import SPLITS
from fastnoisy.storage.csv_writing import write_rows


def write_issues(path: Path, dataset: Dataset, findings: Findings) -> None:
    """Write the split's samples, the most suspect first. One that has only a verified label needs some trouble."""
    labels = dataset.labels
    is_listed = findings.is_judged | labels.unlabelled | (findings.kinds != 0)
    ids = np.flatnonzero(findings.is_audited & is_listed)
    ids = ids[np.argsort(-findings.error[ids], kind="stable")]
    kinds = {bits: " ".join(kinds_in(bits)) for bits in np.unique(findings.kinds).tolist()}
    columns = {
        "path": dataset.keys(ids),
        "given_label": findings.names[findings.given[ids]],
        "suggested_label": findings.names[findings.suggested[ids]],
        "error_probability": findings.error[ids].astype(float).round(6).tolist(),
        "flagged": np.where(findings.flagged[ids], "true", "false").tolist(),
        "junk_probability": findings.junk[ids].astype(float).round(6).tolist(),
        "issues": [kinds[bits] for bits in findings.kinds[ids].tolist()],
    }
    _write(path, columns)


def write_duplicates(path: Path, dataset: Dataset, findings: Findings, duplicates: Duplicates) -> None:
    first, second = duplicates.pairs.T
    splits = np.array(SPLITS, object)
    columns = {
        "path": dataset.keys(first),
        "label": findings.names[findings.label[first]],
        "other_path": dataset.keys(second),
        "other_label": findings.names[findings.label[second]],
        "similarity": duplicates.similarity.round(4).tolist(),
        "split": splits[findings.split[first]],
        "other_split": splits[findings.split[second]],
        "group": duplicates.groups[first].tolist(),
    }
    _write(path, columns)


def _write(path: Path, columns: dict) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        write_rows(file, list(columns), zip(*columns.values(), strict=True))
