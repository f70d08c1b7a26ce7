"""A review from start to end: the audit on the desk, the log of decisions, and applying them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fastnoisy.auditing.decision_log import DecisionLog
from fastnoisy.auditing.decisions import Decision, applied_times, identity_of
from fastnoisy.auditing.desk import Desk
from fastnoisy.auditing.findings import Findings
from fastnoisy.auditing.outputs import DECISIONS, FINDINGS, SKETCHES
from fastnoisy.auditing.relabel import apply_decisions
from fastnoisy.console import diverted, say
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards import versions
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.csv_writing import as_text
from fastnoisy.storage.locks import exclusive
from fastnoisy.storage.urls import PathLike, locate


class Session:
    """Any thread may call it."""

    def __init__(self, data: PathLike, out: PathLike) -> None:
        self._data = locate(data)
        folder = locate(out)
        if not isinstance(folder, Path):
            raise FastnoisyError(f"A review writes SQLite, which needs a local folder. Copy {folder} to one.")
        self._out = folder
        self._lock = threading.Lock()
        self._applying: threading.Thread | None = None
        self._outcome = ""
        self._warning = ""
        dataset, findings = self._current_audit()
        self._log = DecisionLog(folder / DECISIONS)
        self._log.recover(applied_times(dataset).tolist())
        self._desk = self._new_desk(dataset, findings)

    def close(self) -> None:
        with self._lock:
            self._log.close()

    @contextmanager
    def desk(self) -> Iterator[Desk]:
        """Yield the desk, up to date and for this thread alone."""
        with self._lock:
            self._desk.catch_up()
            yield self._desk

    def page(self) -> str:
        """Return the page, and notice if `relabel` or `classes` has been run beside the server."""
        current = versions.read_history(self._data)["current"]
        with self.desk() as desk:
            if current != desk.dataset.label_version and self._applying is None:
                self._warning = self._warning or f"The labels are now at version {current}. Apply audits them again."
            return desk.page

    def status(self, reviewer: str, ids: list[int]) -> dict[str, Any]:
        with self.desk() as desk:
            return desk.progress() | {
                "items": desk.items(desk.checked(ids)),
                "can_undo": bool(self._log.undoable(reviewer)),
                "is_applying": self._applying is not None,
                "outcome": self._outcome,
                "warning": self._warning,
            }

    def _current_audit(self) -> tuple[Dataset, Findings]:
        """Return the data set and its audit, which is repeated if a label version or an append has outdated it."""
        dataset = Dataset(self._data)
        findings = self._read_findings(dataset)
        if len(findings) == len(dataset) and findings.about["summary"]["label_version"] == dataset.label_version:
            return dataset, findings
        from fastnoisy.auditing.audit import audit  # it imports torch, which a review needs only here

        say("The data set has changed since the audit, which is repeated.")
        summary = audit(self._data, self._out, **findings.about["settings"])
        dataset = Dataset(self._data, summary["label_version"])
        return dataset, self._read_findings(dataset)

    def _read_findings(self, dataset: Dataset) -> Findings:
        findings = Findings.read(self._out / FINDINGS)
        remedy = f"Run `fastnoisy audit {self._data} {self._out}` first."
        if findings is None or not (self._out / SKETCHES).is_file():
            raise FastnoisyError(f"{self._out} holds no audit that this release can review. {remedy}")
        if findings.about["dataset"] != identity_of(dataset, len(findings)):
            raise FastnoisyError(f"{self._out} is the audit of another data set than {self._data}. {remedy}")
        return findings

    def _new_desk(self, dataset: Dataset, findings: Findings) -> Desk:
        return Desk(dataset, findings, np.load(self._out / SKETCHES, mmap_mode="r", allow_pickle=False), self._log)

    def start_applying(self) -> None:
        """Write the decisions as a label version, and audit again in the background. Reviewers may go on meanwhile."""
        with self.desk() as desk:
            if self._applying is not None:
                return
            self._outcome = self._write_version(desk)
            self._warning = ""
            self._applying = threading.Thread(target=self._refit, name="refit", daemon=True)
            self._applying.start()

    def _write_version(self, desk: Desk) -> str:
        """Return what happened, for the page."""
        until = self._log.last_time()
        decisions = [
            Decision(repr(path), as_text(path), action, label, image_id, f"t{time}")
            for path, image_id, action, label, time in desk.pending_in_log().values()
            if time <= until
        ]
        if not decisions:
            return "There was nothing to apply."
        messages: list[str] = []
        with exclusive(self._data), diverted(messages.append):
            outcome = apply_decisions(Dataset(self._data), decisions, self._out / DECISIONS)
        self._log.mark_applied(until)
        if len(outcome.outdated):
            messages.append(f"{len(outcome.outdated):,} were left out, since later corrections have replaced them.")
        return " ".join([f"Applied {outcome.applied:,} decisions.", *messages])

    def _refit(self) -> None:
        desk = None
        failure = ""
        try:
            desk = self._new_desk(*self._current_audit())
        except Exception as error:  # the page must learn of it, whatever it is
            failure = f"The decisions are applied, but the new audit failed: {error}"
            say(failure)
        with self._lock:
            self._desk = desk or self._desk
            self._warning = failure
            self._applying = None
