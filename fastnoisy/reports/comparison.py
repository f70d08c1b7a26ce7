"""`fastnoisy compare`: runs side by side, with those that differ only in their seed taken together."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnoisy.distributed.world import join_world
from fastnoisy.errors import FastnoisyError
from fastnoisy.reports import plots, wording
from fastnoisy.reports.confusion import confusion_view
from fastnoisy.reports.measures import macro_averages
from fastnoisy.reports.memorisation import feature_picture, memorised
from fastnoisy.reports.pages import PageFile
from fastnoisy.settings import Settings, defining
from fastnoisy.storage.files import read_json, read_json_lines
from fastnoisy.storage.urls import PathLike
from fastnoisy.training.predictions import Predictions, summarise
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.scoring import Exam
from fastnoisy.training.trained import Trained

_AVERAGED = ("best", "last", "macro_f1", "other", "with_given_label", "memorised", "minutes")
_OF_FIRST_SEED = ("labels_used", "labels", "samples", "left_out", "other_labels")


def compare(*runs: PathLike, data: PathLike | None = None, out: PathLike = "compare.html") -> dict[str, Any]:
    """Score finished runs on test, or on val if one has no test split. Write the page `out`, and return its table.

    Each run is scored on its own data set, or on `data`.
    """
    folders = list({str(folder.path.resolve()): folder for folder in map(RunFolder, runs)}.values())
    if not folders:
        raise FastnoisyError("Name the runs to compare.")
    page = PageFile(out, "compare", "Comparison of runs")
    groups = _group_by_settings(folders)
    has_test = all(len(Exam(group[0].path, data).dataset.labelled("test")) for group in groups.values())
    split = "test" if has_test else "val"

    rows = []
    details: list[dict[str, Any]] = []
    exams = set()
    short_paths = _short_paths(folders)
    for name, members in zip(_names([dict(key) for key in groups]), groups.values(), strict=True):
        results = [_examine(run, data, split, run is members[0]) for run in members]
        row = {"name": name, "runs": [str(run.path) for run in members]}
        row |= {key: results[0][key] for key in _OF_FIRST_SEED}
        rows.append(row | {key: _spread([result[key] for result in results]) for key in _AVERAGED})
        details.append(
            results[0] | {"colour": plots.colour(len(details)), "folders": [short_paths[run] for run in members]}
        )
        exams.add(frozenset(result["questions"] for result in results))
    same_samples = len(exams) == 1
    _mark_best(rows, same_samples)

    def write() -> None:
        curves = plots.learning_curves([list(map(_epochs, members)) for members in groups.values()])
        page.write(
            "compare.html",
            split=split,
            rows=list(zip(rows, details, strict=True)),
            same_samples=same_samples,
            curves=curves,
            feature_colours=plots.FEATURE_COLOURS,
            wording=wording,
        )

    join_world().on_main(write)
    return {"split": split, "rows": rows, "same_samples": same_samples, "page": str(out)}


def _group_by_settings(folders: list[RunFolder]) -> dict[tuple, list[RunFolder]]:
    groups: dict[tuple, list[RunFolder]] = {}
    for folder in folders:
        record = folder.read_record()
        if not folder.summary.is_file():
            raise FastnoisyError(f"{folder.path} has not finished. Repeat its `fastnoisy train` command first.")
        settings = defining(record["settings"]) | {"data": record["data"], "fingerprint": record["fingerprint"]}
        identity = tuple(pair for pair in settings.items() if pair[0] != "seed")
        groups.setdefault(identity, []).append(folder)
    return groups


def _names(groups: list[dict[str, Any]]) -> list[str]:
    """Name a group by its method, and by the settings in which it is unlike most of the others and the default."""
    names = []
    for group in groups:
        defaults = defining(Settings(method=group["method"]))
        words = [group["method"]]
        for key, value in group.items():
            values = Counter(other[key] for other in groups if key in other)
            is_usual = values[value] > values.total() / 2
            is_default = key in defaults and value == defaults[key] and values.most_common(1)[0][1] == values[value]
            if not (is_usual or is_default or key in ("method", "fingerprint")):
                words.append(f"{key}={value:.3g}" if isinstance(value, float) and value % 1 else f"{key}={value}")
        names.append(" ".join(words))
    return [
        name if names.count(name) == 1 else f"{name} #{names[: place + 1].count(name)}"
        for place, name in enumerate(names)
    ]


def _short_paths(folders: list[RunFolder]) -> dict[RunFolder, str]:
    """Leave out the parent folder, if all runs share it."""
    if len({folder.path.parent for folder in folders}) == 1:
        return {folder: folder.path.name or str(folder.path) for folder in folders}
    return {folder: str(folder.path) for folder in folders}


def _mark_best(rows: list[dict[str, Any]], same_samples: bool) -> None:
    highest = max(row["best"]["mean"] for row in rows)
    for row in rows:
        row["is_best"] = same_samples and len(rows) > 1 and row["best"]["mean"] == highest


def _epochs(run: RunFolder) -> list[dict[str, Any]]:
    return [line for line in read_json_lines(run.metrics) if "val_accuracy" in line]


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

    def predict(trained: Trained) -> Predictions:
        evaluator = trained.evaluator(dataset, chosen.ids)
        return evaluator.predict(chosen.ids, chosen.labels, trained.position.image_size, merged=exam.merged)

    predictions = predict(best)
    score = summarise(predictions, dataset, chosen.labels, exam.classes)
    headline = predictions.headline(dataset)
    last_headline = headline if last.position.epoch == best.position.epoch else predict(last).headline(dataset)
    divided = exam.division(dataset)
    result = {
        "best": score["accuracy"],
        "last": float(last_headline.right.mean()),
        "macro_f1": macro_averages(headline)["macro_f1"],
        "labels": score["labels"],
        "samples": score["samples"],
        "left_out": chosen.left_out,
        "other": score.get("other", {}).get("accuracy"),
        "other_labels": score.get("other", {}).get("labels"),
        "with_given_label": score.get("with_given_label", {}).get("accuracy"),
        "memorised": memorised(last, exam, divided) if divided else None,
        "minutes": summary["seconds"] / 60,
        "labels_used": summary["labels_used"],
        "questions": _digest(headline, exam),
    }
    if with_figures:
        result["confusion"] = confusion_view(*headline.confusions(), exam.classes)
        train = divided.splits.train if divided else headline.ids[:0]
        result["picture"] = feature_picture(last, exam, train, headline.ids, split)
    return result


def _digest(scored: Predictions, exam: Exam) -> str:
    """Return a name for the scored images with their labels, which depends on no id and no class number."""
    names = np.array(exam.classes, object)[scored.truth]
    pairs = sorted(zip(exam.dataset.digests[scored.ids].tolist(), names, strict=True))
    return hashlib.sha256(repr(pairs).encode()).hexdigest()
