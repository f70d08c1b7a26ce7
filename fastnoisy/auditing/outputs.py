"""Which files in OUT are an audit's."""

from fastnoisy.auditing import label_studio
from fastnoisy.reports.pages import is_page
from fastnoisy.storage.files import local_copy, sha256
from fastnoisy.storage.ownership import Output, peek, peek_json
from fastnoisy.storage.urls import Place

SUMMARY = "audit.json"
FILES = ("issues.csv", "near_duplicates.csv", "report.html", "label_studio.json", "label_studio.xml", SUMMARY)
_SUMMARY_FIELDS = {"samples", "flagged", "noise_rate", "near_duplicates", "label_version", "issues_sha256"}
_PAIRS_HEADER = b"path,label,other_path,other_label,similarity\n"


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
        "near_duplicates.csv": peek(folder / "near_duplicates.csv") == _PAIRS_HEADER,  # rows could hold edits
        "report.html": is_page(folder / "report.html", "Label audit"),
        "label_studio.json": label_studio.is_tasks(folder / "label_studio.json"),
        "label_studio.xml": label_studio.is_config(folder / "label_studio.xml"),
    }
    if peek(folder / "issues.csv"):
        with local_copy(folder / "issues.csv") as local:
            marks["issues.csv"] = sha256(local) == summary["issues_sha256"]
    return [name for name, is_marked in marks.items() if is_marked]
