"""`fastnoisy compare`: runs side by side, with those that differ only in their seed taken together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastnoisy.errors import FastnoisyError
from fastnoisy.randomness import shuffled
from fastnoisy.reports import plots
from fastnoisy.reports.confusion import confusion_view
from fastnoisy.reports.pages import is_page, write_page
from fastnoisy.settings import defining
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels
from fastnoisy.shards.oracle import oracle_labels
from fastnoisy.storage.files import read_json, read_json_lines
from fastnoisy.storage.ownership import single_file
from fastnoisy.storage.urls import PathLike, locate
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.predictions import headline_samples, summarise
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.scoring import Exam
from fastnoisy.training.seen import Divided
from fastnoisy.training.trained import Trained

_MOST_WRONG_LABELS = 5000
_POINTS = 600


def compare(*runs: PathLike, data: PathLike | None = None, out: PathLike = "compare.html") -> dict[str, Any]:
    """Score finished runs on test, or on val if one has no test split. Write the page `out`, and return its table.

    Each run is scored on its own data set, or on `data`.
    """
    folders = list({str(folder.path.resolve()): folder for folder in map(RunFolder, runs)}.values())
    if not folders:
        raise FastnoisyError("Name the runs to compare.")
    target = locate(out)
    output = single_file(target, "compare", lambda path: is_page(path, "Comparison of runs"))
    groups: dict[tuple, list[RunFolder]] = {}
    for folder in folders:
        record = folder.read_record()
        if not folder.summary.is_file():
            raise FastnoisyError(f"{folder.path} has not finished. Repeat its `fastnoisy train` command first.")
        settings = defining(record["settings"]) | {"data": record["data"], "fingerprint": record["fingerprint"]}
        identity = tuple(pair for pair in settings.items() if pair[0] != "seed")
        groups.setdefault(identity, []).append(folder)
    split = "test" if all(len(Exam(group[0].path, data).dataset.split("test")) for group in groups.values()) else "val"

    rows = []
    details: list[dict[str, Any]] = []
    for name, members in zip(_names([dict(key) for key in groups]), groups.values(), strict=True):
        results = [_examine(run, data, split, run is members[0]) for run in members]
        row = {"name": name, "runs": [str(run.path) for run in members], "labels_used": results[0]["labels_used"]}
        row |= {key: results[0][key] for key in ("labels", "samples", "left_out", "other_labels")}
        keys = ("best", "last", "other", "with_given_label", "memorised", "minutes")
        rows.append(row | {key: _spread([result[key] for result in results]) for key in keys})
        details.append(results[0] | {"colour": plots.colour(len(details))})
    curves = [
        [[line for line in read_json_lines(run.metrics) if "val_accuracy" in line] for run in g]
        for g in groups.values()
    ]
    page = {"split": split, "rows": list(zip(rows, details, strict=True)), "curves": plots.learning_curves(curves)}
    with output.replacing([target.name]) as stage:
        write_page(stage / target.name, "compare.html", **page, feature_colours=plots.FEATURE_COLOURS)
    return {"split": split, "rows": rows, "page": str(out)}


def _names(groups: list[dict[str, Any]]) -> list[str]:
    """Name a group by its method, and by the settings in which it is not like most of the others."""
    values = {name: [other[name] for other in groups if name in other] for group in groups for name in group}
    usual = {name: max(found, key=found.count) for name, found in values.items()}
    unnamed = ("method", "fingerprint")
    names = [
        " ".join([group["method"], *(f"{n}={v}" for n, v in group.items() if v != usual[n] and n not in unnamed)])
        for group in groups
    ]
    return [
        name if names.count(name) == 1 else f"{name} fingerprint={group['fingerprint'][:8]}"
        for name, group in zip(names, groups, strict=True)
    ]


def _spread(values: Sequence[float | None]) -> dict[str, float | None] | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return {"mean": float(np.mean(known)), "deviation": float(np.std(known, ddof=1)) if len(known) > 1 else None}


def _examine(run: RunFolder, data: PathLike | None, split: str, with_figures: bool) -> dict[str, Any]:
    summary = read_json(run.summary)
    best = Trained.load(run.path, "best")
    last = Trained.load(run.path, "last")
    exam = Exam(run.path, data)
    dataset = exam.dataset
    chosen = exam.select(split)
    ids = chosen.ids
    labels = chosen.labels
    evaluator = last.evaluator(dataset)
    predictions = best.evaluator(dataset).predict(ids, labels, best.position.image_size)
    score = last_score = summarise(predictions, dataset, labels, best.classes)
    if last.position.epoch != best.position.epoch:
        last_score = evaluator.score(ids, labels, last.classes, last.position.image_size)
    divided = exam.division(dataset)
    result = {
        "best": score["accuracy"],
        "last": last_score["accuracy"],
        "labels": score["labels"],
        "samples": score["samples"],
        "left_out": chosen.left_out,
        "other": score.get("other", {}).get("accuracy"),
        "other_labels": score.get("other", {}).get("labels"),
        "with_given_label": score.get("with_given_label", {}).get("accuracy"),
        "memorised": _memorised(last, evaluator, divided) if divided else None,
        "minutes": summary["seconds"] / 60,
        "labels_used": summary["labels_used"],
    }
    if with_figures:
        pairs, counts = predictions.headline(dataset).confusions()
        result["confusion"] = confusion_view(pairs, counts, best.classes)
        train = divided.splits.train if divided else ids[:0]
        scored = ids[headline_samples(dataset, ids)[0]]
        result["picture"] = _picture(
            last, evaluator, exam.labels(np.concatenate([train, scored])), train, scored, split
        )
    return result


def _memorised(trained: Trained, evaluator: Evaluator, divided: Divided) -> float | None:
    """Return the share of the wrong training labels that the last weights repeat.

    The truth is as it is known now. A label that was corrected before the run began was never trained on.
    """
    dataset = evaluator.dataset
    train = divided.splits.train
    then = divided.dataset.labels
    given, verified = dataset.labels.given[train], dataset.labels.verified[train]
    truth = np.where(verified != ABSENT, verified, oracle_labels(dataset)[train])
    is_wrong = (given != ABSENT) & (truth != ABSENT) & (given != truth) & ~then.reviewed[train]
    if trained.method.uses_verified:  # it was told of those
        is_wrong &= then.verified[train] == ABSENT
    if not is_wrong.any():
        return None
    ids = np.sort(shuffled(train[is_wrong], "memorised")[:_MOST_WRONG_LABELS])
    predicted = evaluator.logits(ids, trained.position.image_size).argmax(1).cpu().numpy()
    return float((predicted == then.given[ids]).mean())


def _picture(
    trained: Trained, evaluator: Evaluator, labels: Labels, train: np.ndarray, held_out: np.ndarray, split: str
) -> Any:
    """Project three classes' features onto the plane through their templates (DAT's section 4.4)."""
    chosen = np.flatnonzero(np.bincount(labels.best()[held_out]))[:3]
    if len(chosen) < 3:
        return None
    panels = {}
    head = trained.method.module.head
    for title, ids, values in (("train, by given label", train, labels.given), (split, held_out, labels.best())):
        if len(ids := np.sort(shuffled(ids[np.isin(values[ids], chosen)], "picture")[:_POINTS])):
            with torch.no_grad():
                features, templates = head.last_layer(evaluator.features(ids, trained.position.image_size))
            plane = plots.template_plane(templates.detach().cpu().numpy()[chosen])
            panels[title] = features.cpu().numpy() @ plane, np.searchsorted(chosen, values[ids])
    return {"classes": [trained.classes[number] for number in chosen], "image": plots.feature_picture(panels)}
