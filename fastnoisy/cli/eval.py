"""`fastnoisy eval` on the command line."""

from typing import Any, Literal

import fastnoisy
from fastnoisy.cli.arguments import RunFolder
from fastnoisy.cli.printing import print_classes, print_line, show


def eval(
    run: RunFolder,
    /,
    data: str | None = None,
    split: Literal["train", "val", "test"] = "test",
    checkpoint: Literal["best", "last", "teacher"] = "best",
    json: bool = False,
) -> None:
    """Score a run.

    Args:
        run: The run's folder.
        data: A data set other than the run's own, or its own in a new place.
        split: The samples to score. Without --data, train gives the accuracy on the images trained on.
        checkpoint: The weights that were best on val, the last ones, or the frozen teacher with its head.
        json: Print one JSON object.
    """
    show(fastnoisy.eval(run, data=data, split=split, checkpoint=checkpoint), json, print_evaluation)


def print_evaluation(result: dict[str, Any]) -> None:
    print_line("The {checkpoint} weights (epoch {epoch}) on the {labels} labels of {split}:".format(**result))
    print_classes(
        ["class", "samples", "correct", "accuracy"],
        [(name, *row.values()) for name, row in result["per_class"].items()],
    )
    scores = {"From the image alone": result, "With the given label": result.get("with_given_label")}
    if other := result.get("other"):
        scores[f"From the image alone, on the {other['labels']} labels"] = other
    for title, score in scores.items():
        if score:
            low, high = score["confidence_interval"]
            counts = f"{score['correct']:,} of {score['samples']:,}"
            print_line(f"{title}: {score['accuracy']:.1%} ({counts}; 95% interval {low:.1%} to {high:.1%})")
    if result["is_training_accuracy"]:
        print_line("The run trained on these images, so this is no estimate of its accuracy on new ones.")
    if result["label_version"] != result["trained_on_label_version"]:
        print_line(
            "These labels are version {label_version}; the run trained on version {trained_on_label_version}.".format(
                **result
            )
        )
    print_left_out(result["left_out"])


def print_left_out(counts: dict[str, int | None], prefix: str = "") -> None:
    if counts["trained"] is None:
        print_line(
            f"{prefix}The run is of an older format and its data set is gone: it may have trained on these images."
        )
    elif counts["trained"]:
        print_line(f"{prefix}{counts['trained']:,} samples are left out: the run trained on them, or on copies.")
    if counts["unknown_class"]:
        print_line(f"{prefix}{counts['unknown_class']:,} samples are left out: the run does not know their classes.")
