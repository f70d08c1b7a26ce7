"""The sentences and the order in which the terminal and the pages give a score. It imports nothing heavy."""

from typing import Any

LABEL_KINDS = {
    "verified": "verified labels",
    "given": "given labels",
    "best": "the best labels (verified, or else given)",
}
NOT_COMPARABLE = "The runs were scored on different samples or labels, so none is marked as the best."
_LEFT_OUT = {
    "trained": "the run trained on them, or on others of their groups, such as copies",
    "unknown_class": "the run does not know their classes",
    "unlabelled": "they have no label",
    "junk": "they are junk",
}


def subject(result: dict[str, Any]) -> str:
    weights = "The {checkpoint} weights (epoch {epoch})".format(**result)
    if result["checkpoint"] == "teacher":
        weights = "The teacher"
    return f"{weights} on {result['split']}, by {LABEL_KINDS[result['labels']]}"


def with_interval(score: dict[str, Any]) -> str:
    low, high = score["confidence_interval"]
    counts = f"{score['correct']:,} of {score['samples']:,}"
    return f"{score['accuracy']:.1%} ({counts}; 95% interval {low:.1%} to {high:.1%})"


def accuracies(result: dict[str, Any]) -> list[str]:
    lines = [f"From the image alone: {with_interval(result)}"]
    if other := result.get("other"):
        lines.append(f"From the image alone, by {LABEL_KINDS[other['labels']]}: {with_interval(other)}")
    if corrected := result.get("with_given_label"):
        lines.append(f"With the given label: {with_interval(corrected)}")
    return lines


def thresholds(found: dict[str, Any]) -> list[str]:
    wanted = f"{100 * found['wanted_precision']:g}% precision"
    if found["measured"] is None:
        return [f"No threshold reaches {wanted} on these samples."]
    rule = "a probability of {threshold:g} or more, which keeps {coverage:.1%} of the images"
    measured = f"For {wanted} on these samples, accept {rule.format(**found['measured'])}."
    if found["cautious"] is None:
        return [measured, "They are too few to show that any threshold will reach it on new images."]
    return [measured, f"To allow for chance on new images, accept {rule.format(**found['cautious'])}."]


def caveats(result: dict[str, Any]) -> list[str]:
    lines = []
    if result["is_training_accuracy"]:
        lines.append("The run trained on these images, so this is no estimate of its accuracy on new ones.")
    if result["labels"] != "verified":
        lines.append("A right prediction counts as a mistake wherever a given label is wrong.")
    version = result["label_version"]
    trained_on = result["trained_on_label_version"]
    if version != trained_on:
        lines.append(f"These labels are version {version}; the run trained on version {trained_on}.")
    if merged := result["merged_classes"]:
        lines.append(f"{len(merged):,} of the run's classes have been merged into others since, and are scored so.")
    return lines + left_out(result["left_out"])


def left_out(counts: dict[str, int | None]) -> list[str]:
    lines = [f"{counts[key]:,} samples are left out: {reason}." for key, reason in _LEFT_OUT.items() if counts[key]]
    if counts["trained"] is None:
        lines.append("The run is of an older format and its data set is gone: it may have trained on these images.")
    return lines


def worst_classes_first(per_class: dict[str, dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """Leave out the classes that have no sample and no prediction."""
    rows = [(name, row) for name, row in per_class.items() if row["f1"] is not None]
    return sorted(rows, key=lambda pair: (not pair[1]["samples"], pair[1]["f1"], -pair[1]["samples"]))


def worst_slices_first(slices: dict[str, dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """Order by the upper end of the interval, so that a slice of one unlucky image does not lead."""
    rows = [(value or "(empty)", row) for value, row in slices.items()]
    return sorted(rows, key=lambda pair: pair[1]["confidence_interval"][1])


def spread(value: dict[str, Any] | None) -> str:
    """Return a mean over seeds, with its standard deviation."""
    if value is None:
        return "-"
    return f"{value['mean']:.1%}" + ("" if value["deviation"] is None else f" ±{100 * value['deviation']:.1f}")


def basis(row: dict[str, Any]) -> list[str]:
    """Return what a row of `compare` trained on, and was scored on."""
    lines = [
        "Trained on {given:,} given and {verified:,} verified labels.".format(**row["labels_used"]),
        f"Scored on {row['samples']:,} samples, by {LABEL_KINDS[row['labels']]}.",
    ]
    if row["other"]:
        lines.append(f"By {LABEL_KINDS[row['other_labels']]}, the best epoch gets {spread(row['other'])}.")
    return lines + left_out(row["left_out"])
