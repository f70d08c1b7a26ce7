"""`fastnoisy eval` on the command line."""

from typing import Annotated, Any, Literal

import tyro

import fastnoisy
from fastnoisy.cli.arguments import RunFolder
from fastnoisy.cli.printing import as_text, print_classes, print_line, print_table, show
from fastnoisy.reports import wording

_MOST_SLICES = 20
_MOST_CONFUSIONS = 3


def eval(
    run: RunFolder,
    /,
    data: str | None = None,
    split: Literal["train", "val", "test"] = "test",
    checkpoint: Literal["best", "last", "teacher"] = "best",
    by: Annotated[tuple[str, ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="COLUMN")] = (),
    wanted_precision: float = 0.95,
    report: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None,
    json: bool = False,
) -> None:
    """Score a run.

    Args:
        run: The run's folder.
        data: A data set other than the run's own, or its own in a new place.
        split: The samples to score. Without --data, train gives the accuracy on the images trained on.
        checkpoint: The weights that were best on val, the last ones, or the frozen teacher with its head.
        by: Also score each value of this column of the source.
        wanted_precision: Find the probability above which this share of the predictions is right.
        report: Write a page with the scores, the confusions and the worst mistakes.
        json: Print one JSON object.
    """
    result = fastnoisy.eval(
        run, data=data, split=split, checkpoint=checkpoint, by=by, wanted_precision=wanted_precision, report=report
    )
    show(result, json, print_evaluation)


def print_evaluation(result: dict[str, Any]) -> None:
    print_line(f"{wording.subject(result)}:")
    keys = ["samples", "precision", "recall", "f1"]
    classes = wording.worst_classes_first(result["per_class"])
    print_classes(["class", *keys], [(name, *(row[key] for key in keys)) for name, row in classes])
    for column, slices in result.get("slices", {}).items():
        _print_slices(column, slices)
    for line in wording.accuracies(result):
        print_line(line)
    print_line("Macro precision {macro_precision:.1%}, recall {macro_recall:.1%}, F1 {macro_f1:.1%}".format(**result))
    top_five = "" if result["top5_accuracy"] is None else f", top-5 accuracy {result['top5_accuracy']:.1%}"
    print_line(f"Calibration error {result['calibration_error']:.1%}{top_five}")
    if confusions := result["confusions"][:_MOST_CONFUSIONS]:
        pairs = (f"{as_text(row['label'])} as {as_text(row['predicted'])} ({row['samples']:,})" for row in confusions)
        print_line(f"Most often mistaken: {', '.join(pairs)}")
    for line in wording.thresholds(result["thresholds"]) + wording.caveats(result):
        print_line(line)
    if "report" in result:
        print_line(f"The plots and the worst mistakes are in {result['report']}.")


def _print_slices(column: str, slices: dict[str, dict[str, Any]]) -> None:
    rows = [
        (
            value,
            row["samples"],
            row["accuracy"],
            "{:.0%} to {:.0%}".format(*row["confidence_interval"]),
            row["macro_f1"],
        )
        for value, row in wording.worst_slices_first(slices)[:_MOST_SLICES]
    ]
    print_table([as_text(column), "samples", "accuracy", "95% interval", "macro f1"], rows)
    if len(slices) > len(rows):
        print_line(f"--json lists the other {len(slices) - len(rows):,} values.")
