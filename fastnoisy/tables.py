"""The commands' results as text for a terminal."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.table import Table

from fastnoisy.console import plain_console

_MOST_CLASSES = 40


def _print_line(text: str) -> None:
    plain_console().print(text, soft_wrap=True)


def _print_table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(header[0], box=box.SIMPLE_HEAD)
    for name in header[1:]:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(*(_text(cell) for cell in row))
    console = plain_console()
    console.width = max(console.width, console.measure(table, options=console.options.update_width(200)).maximum)
    console.print(table, crop=False)


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.1%}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return "-" if cell is None else cell if cell.isprintable() else repr(cell)


def _print_classes(header: list[str], rows: list[tuple[Any, ...]]) -> None:
    _print_table(header, rows[:_MOST_CLASSES])
    if len(rows) > _MOST_CLASSES:
        _print_line(f"--json lists the other {len(rows) - _MOST_CLASSES:,} classes.")


def print_inspection(report: dict[str, Any]) -> None:
    checked = "; all checksums match" if report["checksums_verified"] else ""
    _print_line(
        f"{len(report['classes']):,} classes, {report['shards']:,} shards, {report['bytes'] / 1e6:,.1f} MB{checked}"
    )
    splits, counts = report["splits"], report["class_counts"]
    _print_table(
        ["split", "samples", "given", "verified", "both"], ((name, *row.values()) for name, row in splits.items())
    )
    _print_classes(["class", *counts], list(zip(report["classes"], *counts.values(), strict=True)))
    for key, samples in (("noise", "verified samples"), ("oracle_noise", "training samples with an oracle label")):
        if noise := report[key]:
            _print_line(f"{noise['rate']:.1%} of the given labels are wrong among {noise['samples']:,} {samples}.")
    if report["noise"] and report["noise"]["confusions"]:
        _print_table(["verified as", "given as", "samples"], (pair.values() for pair in report["noise"]["confusions"]))
    if report["label_version"]:
        _print_line(f"These are the labels of version {report['label_version']}.")
    if duplicates := report["duplicates"]:
        _print_line(
            "{groups:,} images occur more than once, {conflicting:,} of them with conflicting labels (see "
            "duplicates.jsonl). {left_train:,} left train for being in val or test (see leaks.jsonl).".format(
                **duplicates
            )
        )
        if left_val := duplicates.get("left_val", 0):
            _print_line(f"{left_val:,} left val for being in test.")
    _print_line(
        f"{report['quarantined']:,} files are quarantined"
        + (" (see quarantine.jsonl):" if report["quarantined"] else ".")
    )
    for entry in report["quarantine_examples"]:
        _print_line(f"  {_text(entry['path'])}: {_text(entry['reason'])}")


def print_evaluation(result: dict[str, Any]) -> None:
    _print_line("The {checkpoint} weights (epoch {epoch}) on the {labels} labels of {split}:".format(**result))
    _print_classes(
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
            _print_line(f"{title}: {score['accuracy']:.1%} ({counts}; 95% interval {low:.1%} to {high:.1%})")
    if result["is_training_accuracy"]:
        _print_line("The run trained on these images, so this is no estimate of its accuracy on new ones.")
    if result["label_version"] != result["trained_on_label_version"]:
        _print_line(
            "These labels are version {label_version}; the run trained on version {trained_on_label_version}.".format(
                **result
            )
        )
    _print_left_out(result["left_out"])


def _print_left_out(counts: dict[str, int | None], prefix: str = "") -> None:
    if counts["trained"] is None:
        _print_line(
            f"{prefix}The run is of an older format and its data set is gone: it may have trained on these images."
        )
    elif counts["trained"]:
        _print_line(f"{prefix}{counts['trained']:,} samples are left out: the run trained on them, or on copies.")
    if counts["unknown_class"]:
        _print_line(f"{prefix}{counts['unknown_class']:,} samples are left out: the run does not know their classes.")


def print_demo(results: dict[str, dict[str, Any]]) -> None:
    _print_line("Test accuracy on digits, with half of the given labels wrong:")
    rows = (
        (
            method,
            result["summary"]["labels_used"]["verified"],
            result["accuracy"],
            result["last_accuracy"],
            result.get("with_given_label", {}).get("accuracy"),
        )
        for method, result in results.items()
    )
    _print_table(["method", "verified labels", "best on val", "last epoch", "with the given label"], rows)
    print_audit(results["auto"]["audit"])


def print_audit(summary: dict[str, Any]) -> None:
    _print_line(
        "About {noise_rate:.1%} of the {samples:,} given training labels are wrong, and {flagged:,} are flagged.\n"
        "Review them in {report}".format(**summary)
    )


def print_versions(history: dict[str, Any]) -> None:
    columns = ["version", "parent", "time", "source", "accepted", "relabelled", "dropped"]
    original = [0, None, None, "the original labels", None, None, None]
    _print_table(columns, [original, *([version[name] for name in columns] for version in history["versions"])])
    _print_line(f"Version {history['current']} is current.")


def print_comparison(result: dict[str, Any]) -> None:
    def spread(value: dict[str, Any] | None) -> str | None:
        if value is None:
            return None
        return f"{value['mean']:.1%}" + ("" if value["deviation"] is None else f" ±{100 * value['deviation']:.1f}")

    _print_line(f"Accuracy on {result['split']}, with the standard deviation over seeds:")
    rows = (
        (
            row["name"],
            len(row["runs"]),
            *(spread(row[key]) for key in ("best", "last", "with_given_label", "memorised")),
            f"{row['minutes']['mean']:.1f}",
            "{given}/{verified}".format(**row["labels_used"]),
        )
        for row in result["rows"]
    )
    _print_table(["method", "seeds", "best", "last", "with label", "memorised", "minutes", "given/verified"], rows)
    for row in result["rows"]:
        other = (
            f" On the {row['other_labels']} labels, the best weights get {spread(row['other'])}."
            if row["other"]
            else ""
        )
        _print_line(f"{_text(row['name'])}: {row['samples']:,} samples, on the {row['labels']} labels.{other}")
        _print_left_out(row["left_out"], "  ")
    _print_line(f"The curves, confusions and features are in {result['page']}.")


def print_diagnosis(report: dict[str, Any]) -> None:
    ranks: dict[tuple[str, str, str], list[int]] = {}
    for check in report["checks"]:
        verdict = "ok" if check["ok"] else "FAILED" if check["needed"] else "absent"
        ranks.setdefault((verdict, check["check"], check["detail"]), []).append(check["rank"])
    everyone = len({check["rank"] for check in report["checks"]})
    for (verdict, name, detail), which in ranks.items():
        where = "" if len(which) == everyone else f" (rank {', '.join(map(str, which))})"
        _print_line(f"{verdict:7}{name}{where}: {detail}")
