"""Which files in OUT are an audit's."""

import re

from fastnoisy.auditing import label_studio
from fastnoisy.reports.pages import is_page
from fastnoisy.storage.files import local_copy, sha256
from fastnoisy.storage.ownership import Output, peek, peek_json
from fastnoisy.storage.urls import Place

SUMMARY = "audit.json"
FINDINGS = "findings.parquet"
SKETCHES = "sketches.npy"
DECISIONS = "review.sqlite"
"""The review server's. No audit touches it."""
FILES = (
    "issues.csv",
    "near_duplicates.csv",
    "report.html",
    "label_studio.json",
    "label_studio.xml",
    FINDINGS,
    SKETCHES,
    SUMMARY,
)
CHECKSUMS = {"issues.csv": "issues_sha256", FINDINGS: "findings_sha256", SKETCHES: "sketches_sha256"}
"""The summary's fields by which these files are known, where a copy of the folder has left the hidden record behind."""
_SUMMARY_FIELDS = {"samples", "flagged", "noise_rate", "near_duplicates", "label_version", "issues_sha256"}
_ONLY_PAIRS_HEADER = re.compile(rb"path,label,other_path,other_label,similarity[a-z_,]*\n")
"""With rows, the table could hold edits."""


def audit_output(folder: Place) -> Output:
    return Output(folder, "audit", _recognise, _is_editable)


def _summary(folder: Place) -> dict:
    summary = peek_json(folder / SUMMARY)
    return summary if summary.keys() >= _SUMMARY_FIELDS else {}


def _is_editable(path: Place) -> bool:
    """People review in the tables themselves. A new audit must not write over that work."""
    return path.name.endswith(".csv") and bool(_summary(path.parent))


def _recognise(folder: Place) -> list[str]:
    if not (summary := _summary(folder)):
        return []
    marks = {
        SUMMARY: True,
        "near_duplicates.csv": bool(_ONLY_PAIRS_HEADER.fullmatch(peek(folder / "near_duplicates.csv"))),
        "report.html": is_page(folder / "report.html", "Label audit"),
        "label_studio.json": label_studio.is_tasks(folder / "label_studio.json"),
        "label_studio.xml": label_studio.is_config(folder / "label_studio.xml"),
    }
    for name, field in CHECKSUMS.items():
        if field in summary and peek(folder / name):
            with local_copy(folder / name) as local:
                marks[name] = sha256(local) == summary[field]
    return [name for name, is_marked in marks.items() if is_marked]
