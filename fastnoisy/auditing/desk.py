"""One audit's samples with the decisions on them, in memory, so that a page of a million takes milliseconds."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Le

from fastnoisy.auditing.decision_log import DecisionLog, Entry
from fastnoisy.auditing.decisions import find_samples, image_ids
from fastnoisy.auditing.findings import KINDS, VERIFIED, Findings
from fastnoisy.auditing.page import audit_page, describe_samples
from fastnoisy.auditing.queues import QUEUES, build_queues
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.class_names import ClassChanges, check_new_names
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.sources.listing import class_name

MOST_ON_PAGE = 500


@dataclass(frozen=True)
class View:
    """A page of a queue. The cursor is a place in the unfiltered queue, so decisions do not shift the pages."""

    queue: str = "all"
    state: Literal["open", "decided", "settled", "any"] = "any"
    kind: str = ""
    given: str = ""
    suggested: str = ""
    least: float = 0
    most: float = 1
    cursor: Annotated[int, Ge(0), Le(2**62)] = 0
    size: Annotated[int, Ge(1), Le(MOST_ON_PAGE)] = 60


@dataclass(frozen=True)
class Change:
    id: int
    action: Literal["accept", "relabel", "new_class", "junk", "drop", ""]
    """An empty one withdraws the decision."""
    label: str = ""
    seen: int = 0
    """The time of the decision that the reviewer's card showed, or 0."""


class Desk:
    """The caller keeps threads from using it at the same time."""

    def __init__(self, dataset: Dataset, findings: Findings, sketches: np.ndarray, log: DecisionLog) -> None:
        self.dataset = dataset
        self.findings = findings
        self.sketches = sketches
        self._log = log
        self._paths = dataset.table("key")["key"].combine_chunks()
        self._queues = build_queues(findings)
        self._numbers = {name: number for number, name in enumerate(findings.classes)}
        self._is_unreviewed = findings.is_open | (findings.settled == VERIFIED)
        self._revision: int | None = None
        self._pending: dict[int, Entry] = {}
        self._ids: dict[str, int] = {}
        """Of the paths that have had a decision."""
        self._decided_at = np.zeros(len(findings), np.int64)
        self._new_classes: Counter[str] = Counter()

    @cached_property
    def page(self) -> str:
        return audit_page(self.findings)

    def catch_up(self) -> None:
        """Read the log at first, and again if another server has written to it."""
        if (revision := self._log.revision_by_others()) != self._revision:
            self._revision = revision
            self.reread()

    def reread(self) -> None:
        for sample in list(self._pending):
            self._set(sample, None)
        for sample, entry in self.pending_in_log().items():
            self._set(sample, entry)

    def pending_in_log(self) -> dict[int, Entry]:
        """Leave out the decisions on images that the data set lacks, as when OUT was another data set's."""
        entries = self._log.pending()
        if not entries:
            return {}
        ids = find_samples(self.dataset, [entry.path for entry in entries], as_stored=True)
        return {
            sample: entry
            for sample, entry, image_id in zip(ids.tolist(), entries, image_ids(self.dataset, ids), strict=True)
            if sample != ABSENT and entry.image_id == image_id
        }

    def _set(self, sample: int, entry: Entry | None) -> None:
        if (old := self._pending.pop(sample, None)) and old.action == "new_class":
            self._new_classes[old.label] -= 1
        self._decided_at[sample] = entry.time if entry else 0
        if entry:
            self._pending[sample] = entry
            self._ids[entry.path] = sample
            if entry.action == "new_class":
                self._new_classes[entry.label] += 1

    def checked(self, ids: list[int]) -> np.ndarray:
        if strangers := [sample for sample in ids if not 0 <= sample < len(self.findings)]:
            raise FastnoisyError(f"There is no sample {strangers[0]}.")
        return np.array(ids, np.int64)

    def items(self, ids: np.ndarray) -> list[dict[str, Any]]:
        items = describe_samples(self.dataset, self.findings, ids, self._paths.take(ids).to_pylist())
        for item in items:
            entry = self._pending.get(item["id"])
            item["decision"] = entry and {"action": entry.action, "label": entry.label, "time": entry.time}
        return items

    def page_of(self, view: View) -> dict[str, Any]:
        queue = self._queue(view.queue)
        places = np.flatnonzero(self._fits(view)[queue])
        offset = int(np.searchsorted(places, view.cursor))
        end = offset + view.size
        return {
            "items": self.items(queue[places[offset:end]]),
            "total": len(places),
            "offset": offset,
            "previous": int(places[max(0, offset - view.size)]) if offset else None,
            "next": int(places[end]) if end < len(places) else None,
        }

    def _queue(self, name: str) -> np.ndarray:
        if name not in QUEUES:
            raise unknown("queue", name, QUEUES)
        if name != "decided":
            return self._queues[name]
        ids = np.flatnonzero(self._decided_at)
        return ids[np.argsort(-self._decided_at[ids], kind="stable")]

    def _fits(self, view: View) -> np.ndarray:
        findings = self.findings
        fits = (findings.error >= view.least) & (findings.error <= view.most)
        if view.state == "decided":
            fits &= self._decided_at != 0
        elif view.state != "any":
            fits &= (self._decided_at == 0) & (findings.is_open == (view.state == "open"))
        if view.kind:
            if view.kind not in KINDS:
                raise unknown("kind", view.kind, KINDS)
            fits &= findings.has(view.kind)
        for name, labels in ((view.given, findings.given), (view.suggested, findings.suggested)):
            if name:
                fits &= labels == self._numbers[name] if name in self._numbers else False
        return fits

    def progress(self) -> dict[str, Any]:
        is_open = self.findings.is_open & (self._decided_at == 0)
        counts = {
            name: int(np.count_nonzero(is_open[queue])) if QUEUES[name].state == "open" else len(queue)
            for name, queue in self._queues.items()
        }
        summary = self.findings.about["summary"]
        return {
            "counts": counts | {"decided": len(self._pending)},
            "reviewed": summary["reviewed"] + int(np.count_nonzero(self._decided_at[self._is_unreviewed])),
            "noise_left": float((self.findings.error * is_open).sum() / max(summary["samples"], 1)),
            "new_classes": list(+self._new_classes),
            "audit": self.findings.about["stamp"],
        }

    def decide(self, reviewer: str, changes: list[Change]) -> int:
        """Write one step. Return how many changes were left out, since someone else had decided first."""
        self.checked([change.id for change in changes])
        fresh = {change.id: change for change in changes if change.seen == self._decided_at[change.id]}
        ids = np.array(list(fresh), np.int64)
        meanings = {(change.action, change.label) for change in fresh.values()}
        resolved = {meaning: self._resolve(*meaning) for meaning in meanings}
        entries = [
            Entry(path, image_id, *resolved[change.action, change.label])
            for change, path, image_id in zip(
                fresh.values(), self._paths.take(ids).to_pylist(), image_ids(self.dataset, ids), strict=True
            )
        ]
        if entries:
            time = self._log.add(reviewer, entries)
            for sample, entry in zip(fresh, entries, strict=True):
                self._set(sample, entry._replace(time=time) if entry.action else None)
        return len(changes) - len(fresh)

    def _resolve(self, action: str, label: str) -> tuple[str, str]:
        """Refuse now what applying would refuse later."""
        if action in ("junk", "drop", ""):
            return action, ""
        if label in self._numbers:
            return "relabel" if action == "new_class" else action, label
        if action != "new_class":
            raise FastnoisyError(f"There is no class {label!r} in this label version. Reload the page.")
        if (name := class_name(label) or "") in self._numbers:
            return "relabel", name
        check_new_names([name], +self._new_classes)
        self.dataset.labelling.names.check(ClassChanges(added=[name]), self.dataset.classes)
        return action, name

    def undo(self, reviewer: str) -> list[str]:
        paths = self._log.undo(reviewer)
        if not self._ids.keys() >= set(paths):  # a withdrawal from before this server started
            self.reread()
            return paths
        for path in paths:
            self._set(self._ids[path], None)
        for entry in self._log.pending(paths):
            self._set(self._ids[entry.path], entry)
        return paths
