"""An audit's files: the table of all labels, the review page, and the tasks for Label Studio."""

import hashlib
import io
from typing import Any

import numpy as np
from PIL import Image

from fastnoisy.auditing import label_studio
from fastnoisy.auditing.decisions import image_ids
from fastnoisy.auditing.ranking import Ranking
from fastnoisy.reports.confusion import confusion_view
from fastnoisy.reports.pages import data_url, write_page
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.images import shrunk
from fastnoisy.storage.csv_writing import write_rows
from fastnoisy.storage.files import atomic, write_json, write_text
from fastnoisy.storage.urls import Place, concurrently

_THUMBNAIL = 224
_MOST_PAIRS = 60
_MOST_CLASSES = 20
_FEWEST_SUSPECTS = 24


def write_tables(out: Place, dataset: Dataset, ranking: Ranking, pairs: np.ndarray, similarity: np.ndarray) -> None:
    names = np.array(dataset.classes, object)
    given = dataset.labels.given
    best = dataset.labels.best()
    header = ("path", "given_label", "suggested_label", "error_probability", "flagged")
    columns = [dataset.keys(ranking.ids), names[given[ranking.ids]], names[ranking.suggested]]
    columns += [
        ranking.error_probability.astype(float).round(6).tolist(),
        np.where(ranking.flagged, "true", "false").tolist(),
    ]
    with atomic(out / "issues.csv") as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        write_rows(file, header, zip(*columns, strict=True))
    header = ("path", "label", "other_path", "other_label", "similarity")
    columns = [column for ids in pairs.T for column in (dataset.keys(ids), names[best[ids]])]
    with atomic(out / "near_duplicates.csv") as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        write_rows(file, header, zip(*columns, similarity.round(4).tolist(), strict=True))


def write_report(
    out: Place, dataset: Dataset, ranking: Ranking, pairs: np.ndarray, summary: dict[str, Any], most: int
) -> None:
    classes = dataset.classes
    labels = dataset.labels
    joint = ranking.joint
    places = np.flatnonzero(labels.verified[ranking.ids] == ABSENT)  # the others need no review
    places = places[: min(max(ranking.flagged[places].sum(), _FEWEST_SUSPECTS), most)]
    suspects = [
        shown | {"given": classes[labels.given[sample]], "suggested": classes[suggested], "probability": float(error)}
        for shown, sample, suggested, error in zip(
            _show(dataset, ranking.ids[places]),
            ranking.ids[places],
            ranking.suggested[places],
            ranking.error_probability[places],
            strict=True,
        )
    ]
    twins = _show(dataset, pairs[:_MOST_PAIRS].ravel())
    totals = joint.sum(0)
    wrong = joint.sum(0) - joint.diagonal()
    by_class = [
        {
            "name": classes[label],
            "samples": round(float(totals[label])),
            "rate": float(wrong[label] / totals[label]),
            "often": classes[int(np.where(np.arange(len(classes)) == label, -1, joint[:, label]).argmax())],
        }
        for label in np.argsort(-wrong, kind="stable")[:_MOST_CLASSES]
        if totals[label] > 0.5
    ]
    cells = np.argwhere(joint > 0.01)
    write_page(
        out / "report.html",
        "audit.html",
        summary=summary,
        classes=classes,
        suspects=suspects,
        twins=list(zip(twins[::2], twins[1::2], strict=True)),
        by_class=sorted(by_class, key=lambda row: -row["rate"]),
        confusion=confusion_view(cells, joint[tuple(cells.T)], classes),
        storage_key=hashlib.sha256(dataset.fingerprint().encode()).hexdigest()[:16],
    )
    write_json(out / "label_studio.json", [label_studio.task(suspect) for suspect in suspects])
    write_text(out / "label_studio.xml", label_studio.labelling_config(classes))


def _show(dataset: Dataset, ids: np.ndarray) -> list[dict[str, Any]]:
    def thumbnail(sample: int) -> str:
        image: Image.Image = Image.open(io.BytesIO(dataset.read(sample).data))
        image.draft(None, (_THUMBNAIL, _THUMBNAIL))  # a JPEG decodes faster at a smaller scale
        image = shrunk(image, _THUMBNAIL)
        image.convert("RGB").save(encoded := io.BytesIO(), "JPEG", quality=80 if max(image.size) > 64 else 95)
        return data_url(encoded.getvalue(), "image/jpeg")

    columns = dataset.keys(ids), concurrently(thumbnail, ids.tolist()), image_ids(dataset, ids)
    return [
        {"path": key, "image": url, "image_id": image_id, "label": dataset.classes[label]}
        for key, url, image_id, label in zip(*columns, dataset.labels.best()[ids], strict=True)
    ]
