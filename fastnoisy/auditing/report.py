"""report.html, which carries the start of each queue with its thumbnails, and the tasks for Label Studio."""

from pathlib import Path

import numpy as np

from fastnoisy.auditing import label_studio
from fastnoisy.auditing.decisions import applied_times, identity_of
from fastnoisy.auditing.findings import DUPLICATE_KINDS, KINDS, Findings
from fastnoisy.auditing.page import audit_page, describe_samples
from fastnoisy.auditing.queues import QUEUES, RANDOM_SAMPLES, build_queues
from fastnoisy.auditing.sketches import nearest_neighbours
from fastnoisy.reports.pages import data_url
from fastnoisy.reports.thumbnails import THUMBNAIL_SIDE, thumbnail
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.files import write_json, write_text
from fastnoisy.storage.urls import concurrently

# With the default of 500 suspects, these keep the file near 20 MB.
_MOST_UNSURE = 200
_MOST_DUPLICATES = 120
_MOST_OF_A_KIND = 60
_MOST_WITH_NEIGHBOURS = 700
_NEIGHBOURS = 3
_NEIGHBOUR_SIDE = 96


def write_report(out: Path, dataset: Dataset, findings: Findings, sketches: np.ndarray, most_suspects: int) -> None:
    queues = build_queues(findings)
    suspects = queues["suspects"][:most_suspects]
    doubtful = np.concatenate([queues["unsure"][:_MOST_UNSURE], suspects])
    listed = np.unique(np.concatenate([doubtful, *_other_examples(findings, queues)]))
    with_neighbours = listed if len(listed) <= _MOST_WITH_NEIGHBOURS else doubtful[:_MOST_WITH_NEIGHBOURS]
    found = nearest_neighbours(sketches, with_neighbours, _NEIGHBOURS)
    neighbours = dict(zip(with_neighbours.tolist(), found, strict=True))

    sides = {other: _NEIGHBOUR_SIDE for others in found for other in others}
    sides |= dict.fromkeys(listed.tolist(), THUMBNAIL_SIDE)
    jpegs = concurrently(lambda sample: thumbnail(dataset, sample, sides[sample]), sides)
    images = {sample: data_url(jpeg, "image/jpeg") for sample, jpeg in zip(sides, jpegs, strict=True)}
    ids = np.array(list(sides), np.int64)
    items = dict(zip(sides, describe_samples(dataset, findings, ids, dataset.keys(ids)), strict=True))

    summary = findings.about["summary"]
    embedded = {
        "dataset": identity_of(dataset, 1),  # of the first shard alone, so that an append keeps the decisions
        "items": list(items.values()),
        "images": images,
        "neighbours": neighbours,
        "queues": {name: _embedded_queue(name, queue, listed, findings) for name, queue in queues.items()},
        "applied_times": applied_times(dataset).tolist(),
        "reviewed": summary["reviewed"],
        "samples": summary["samples"],
        "expected_errors": summary["noise_left"] * summary["samples"],
    }
    write_text(out / "report.html", audit_page(findings, embedded))
    write_json(out / "label_studio.json", [label_studio.task(items[each], images[each]) for each in suspects.tolist()])
    write_text(out / "label_studio.xml", label_studio.labelling_config(findings.classes))


def _other_examples(findings: Findings, queues: dict[str, np.ndarray]) -> list[np.ndarray]:
    everything = queues["all"]
    kinds = [kind for kind in KINDS if kind not in ("wrong_label", *DUPLICATE_KINDS)]
    examples = [everything[findings.has(kind)[everything]][:_MOST_OF_A_KIND] for kind in kinds]
    return [*examples, queues["duplicates"][:_MOST_DUPLICATES], queues["random"][:RANDOM_SAMPLES]]


def _embedded_queue(name: str, queue: np.ndarray, listed: np.ndarray, findings: Findings) -> dict[str, object]:
    counts_open = QUEUES[name].state == "open"
    ids = queue[np.isin(queue, listed)]
    if name == "duplicates":  # a sample that is listed for another reason would stand there without its group
        ids = queue[:_MOST_DUPLICATES]
    return {
        "ids": ids.tolist(),
        "length": len(queue),
        "size": int(findings.is_open[queue].sum()) if counts_open else len(queue),
        "counts_open": counts_open,
    }
