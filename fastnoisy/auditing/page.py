"""What the audit's page shows, whether it is report.html or comes from the review server."""

from typing import Any

import numpy as np
from markupsafe import Markup

from fastnoisy.auditing.decisions import image_ids
from fastnoisy.auditing.findings import DUPLICATE_KINDS, KINDS, SETTLED, Findings, kinds_in
from fastnoisy.auditing.queues import QUEUES
from fastnoisy.reports.confusion import confusion_view
from fastnoisy.reports.pages import render_page
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, SPLITS

SERVED_POLICY = (
    "default-src 'none'; img-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)
_MOST_CLASSES = 12
"""Rows of the table of classes, which stands beside the matrix."""
_MOST_ALIKE = 5


def audit_page(findings: Findings, embedded: dict[str, Any] | None = None) -> str:
    """With `embedded`, the page carries its samples and keeps its decisions in the browser."""
    is_counted = findings.is_judged & (findings.suggested != ABSENT)
    classes = len(findings.classes)
    cells, counts = np.unique(
        findings.suggested[is_counted].astype(np.int64) * classes + findings.given[is_counted], return_counts=True
    )
    confusions = np.stack(np.divmod(cells, classes), 1)
    return render_page(
        "audit.html",
        summary=findings.about["summary"],
        stamp=findings.about["stamp"],
        classes=findings.classes,
        confusion=confusion_view(confusions, counts, findings.classes),
        by_class=_noisiest_classes(findings, confusions, counts),
        kinds=KINDS,
        duplicate_kinds=DUPLICATE_KINDS,
        queues=QUEUES,
        most_alike=_MOST_ALIKE,
        embedded=embedded,
        served_policy=Markup(SERVED_POLICY),
    )


def _noisiest_classes(findings: Findings, confusions: np.ndarray, counts: np.ndarray) -> list[dict[str, Any]]:
    given = findings.given[findings.is_judged]
    samples = np.bincount(given)
    wrong = np.bincount(given, findings.was_wrong[findings.is_judged])
    used = np.flatnonzero(samples)
    rows = []
    for label in used[np.argsort(-wrong[used], kind="stable")[:_MOST_CLASSES]]:
        others = np.flatnonzero((confusions[:, 1] == label) & (confusions[:, 0] != label))
        often = findings.classes[confusions[others[counts[others].argmax()], 0]] if len(others) else ""
        rate = float(wrong[label] / samples[label])
        rows.append({"name": findings.classes[label], "samples": int(samples[label]), "rate": rate, "often": often})
    return sorted(rows, key=lambda row: -row["rate"])


def describe_samples(dataset: Dataset, findings: Findings, ids: np.ndarray, paths: list[str]) -> list[dict[str, Any]]:
    """Return what a card says of each sample. Classes go by name, since a label version may renumber them."""
    columns = {
        "id": ids.tolist(),
        "path": paths,
        "image_id": image_ids(dataset, ids),
        "split": [SPLITS[split] if split >= 0 else "" for split in findings.split[ids]],
        "given": findings.names[findings.given[ids]],
        "label": findings.names[np.where(findings.label[ids] == ABSENT, findings.given[ids], findings.label[ids])],
        "suggested": findings.names[findings.suggested[ids]],
        "error": findings.error[ids].astype(float).round(6).tolist(),
        "kinds": [kinds_in(bits) for bits in findings.kinds[ids].tolist()],
        "settled": [SETTLED[reason] for reason in findings.settled[ids]],
        "group": findings.group[ids].tolist(),
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
