"""Running every check on a split, and putting the results together."""

import hashlib
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from fastnoisy.auditing.alike_classes import find_alike_classes
from fastnoisy.auditing.decisions import identity_of
from fastnoisy.auditing.evidence import Evidence, ids_in_splits
from fastnoisy.auditing.findings import DROPPED, KIND_BITS, KINDS, KNOWN_JUNK, OPEN, REVIEWED, VERIFIED, Findings
from fastnoisy.auditing.image_quality import find_poor_images
from fastnoisy.auditing.near_duplicates import Duplicates, find_near_duplicates, group_duplicates, is_mixed
from fastnoisy.auditing.ranking import Ranking, rank_labels, rank_probabilities
from fastnoisy.auditing.sketches import sketch_samples
from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.settings import AuditSettings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, SPLITS
from fastnoisy.shards.labels import Labels

_JUNK_FROM = 0.5
"""The probability from which a sample is called junk."""
_NARROWEST_FOR_DUPLICATES = 32
"""With fewer features, unrelated images come as close as near-duplicates do."""
_SLOW_FROM = 20_000
"""Samples from which a step takes long enough to be announced."""


class Examination(NamedTuple):
    findings: Findings
    duplicates: Duplicates
    sketches: np.ndarray
    """By id, with zeros where the evidence has no row."""


def labels_to_fit(dataset: Dataset, split: str, covered: np.ndarray) -> Labels:
    """Val and test are judged with the help of train's labels. Train is judged alone, so nothing leaks into it."""
    labels = dataset.labels.only(np.union1d(dataset.split("train"), dataset.split(split))).only(covered)
    if not (len(labels.with_given()) or (labels.unlabelled.any() and len(labels.with_any()))):
        those = "training sample" if len(covered) == len(ids_in_splits(dataset)) else "sample that the file covers"
        raise FastnoisyError(f"No {those} in {dataset.folder} has a given label, so there is nothing to audit.")
    return labels


def examine(dataset: Dataset, evidence: Evidence, settings: AuditSettings) -> Examination:
    def announce(step: str) -> None:
        if len(evidence.ids) >= _SLOW_FROM:
            say(step)

    audited_ids = dataset.split(settings.split)
    is_audited = dataset.column("split") == SPLITS.index(settings.split)
    labels = labels_to_fit(dataset, settings.split, evidence.ids)
    announce("Judging the labels.")
    if evidence.probabilities is None:
        ranking = rank_labels(evidence.parts, labels, len(dataset.classes))
    else:
        ranking = rank_probabilities(evidence.probabilities, evidence.ids, labels, len(dataset.classes))

    announce("Looking for near-duplicates, and for classes that are alike.")
    sketches = sketch_samples(evidence.parts, evidence.ids, len(dataset))
    similar = np.empty((0, 2), np.int64), np.empty(0)
    if evidence.probabilities is None and sketches.shape[1] >= _NARROWEST_FOR_DUPLICATES:
        similar = find_near_duplicates(sketches, evidence.ids)
    duplicates = group_duplicates(dataset.copies, ids_in_splits(dataset), *similar, is_audited)
    alike = find_alike_classes(sketches, labels)
    poor = find_poor_images(dataset, audited_ids) if settings.image_checks else {}

    findings = _assemble(dataset, is_audited, ranking, duplicates.groups, poor)
    summary = _summarize(dataset, findings, audited_ids) | {
        "split": settings.split,
        "near_duplicates": len(duplicates.pairs),
        "alike_classes": [[dataset.classes[first], dataset.classes[second]] for first, second in alike],
        "features": evidence.name,
        "label_version": dataset.label_version,
    }
    stamp = hashlib.sha256(repr((dataset.fingerprint(), settings, summary)).encode()).hexdigest()[:16]
    findings.about.update(summary=summary, settings=asdict(settings), stamp=stamp)
    announce("Writing the tables and the page.")
    return Examination(findings, duplicates, sketches)


def _assemble(
    dataset: Dataset, is_audited: np.ndarray, ranking: Ranking, groups: np.ndarray, poor: dict[str, np.ndarray]
) -> Findings:
    labels = dataset.labels
    best = labels.best()
    split = dataset.column("split")
    is_ranked = is_audited[ranking.ids]

    def by_id(values: np.ndarray, elsewhere: Any = 0) -> np.ndarray:
        dense = np.full(len(dataset), elsewhere, values.dtype)
        dense[ranking.ids[is_ranked]] = values[is_ranked]
        return dense

    settled = np.full(len(dataset), OPEN, np.int8)
    settled[labels.verified != ABSENT] = VERIFIED
    settled[labels.reviewed] = REVIEWED
    settled[labels.junk] = KNOWN_JUNK
    settled[dataset.labelling.dropped] = DROPPED
    is_open = is_audited & (settled == OPEN)
    flagged = by_id(ranking.flagged)
    junk = by_id(ranking.junk_probability)
    is_junk = is_open & (junk >= _JUNK_FROM)
    suggested = np.where(is_open, by_id(ranking.suggested, ABSENT), best)
    suggested[is_junk | ~is_audited | (settled == DROPPED)] = ABSENT

    troubles = poor | {
        "wrong_label": is_open & flagged & ~is_junk,
        "junk": is_junk,
        "unlabelled": is_open & labels.unlabelled,
        "near_duplicate": groups != ABSENT,
        "conflicting_duplicate": is_mixed(groups, best),
        "cross_split_duplicate": is_mixed(groups, split),
    }
    kinds = np.zeros(len(dataset), np.int16)
    for kind, samples in troubles.items():
        kinds[samples] |= KIND_BITS[kind]
    return Findings(
        about={"classes": dataset.classes, "dataset": identity_of(dataset, len(dataset))},
        split=split,
        is_audited=is_audited,
        given=dataset.source_labels().given,
        label=best,
        settled=settled,
        suggested=suggested.astype(np.int32),
        error=by_id(ranking.error_probability),
        flagged=flagged,
        junk=junk,
        certainty=np.maximum(by_id(ranking.confidence, 1), junk),
        review_value=by_id(ranking.review_value),
        kinds=kinds,
        group=groups,
    )


def _summarize(dataset: Dataset, findings: Findings, audited_ids: np.ndarray) -> dict[str, Any]:
    samples = int(findings.is_judged.sum())
    return {
        "samples": samples,
        "noise_rate": float(findings.was_wrong[findings.is_judged].sum(dtype=float) / max(samples, 1)),
        "noise_left": float(findings.error[findings.is_open].sum(dtype=float) / max(samples, 1)),
        "flagged": int(findings.flagged.sum()),
        "suspects": int(findings.has("wrong_label", "junk").sum()),
        "verified": int((dataset.labels.verified[audited_ids] != ABSENT).sum()),
        "reviewed": int(findings.is_audited[dataset.labelling.ids].sum()),
        "kinds": {kind: int(findings.has(kind).sum()) for kind in KINDS},
    }
