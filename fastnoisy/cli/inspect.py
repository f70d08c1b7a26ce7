"""`fastnoisy inspect` on the command line."""

from typing import Any

import fastnoisy
from fastnoisy.cli.arguments import DataFolder
from fastnoisy.cli.printing import as_text, print_classes, print_line, print_table, show


def inspect(data: DataFolder, /, verify: bool = False, json: bool = False) -> None:
    """Show a data set's counts, class balance and label noise.

    Args:
        data: The data set's folder.
        verify: Check every shard's checksum.
        json: Print one JSON object.
    """
    show(fastnoisy.inspect(data, verify=verify), json, print_inspection)


def print_class_counts(report: dict[str, Any]) -> None:
    counts = report["class_counts"]
    print_classes(["class", *counts], list(zip(report["classes"], *counts.values(), strict=True)))


def print_inspection(report: dict[str, Any]) -> None:
    checked = "; all checksums match" if report["checksums_verified"] else ""
    print_line(
        f"{len(report['classes']):,} classes, {report['shards']:,} shards, {report['bytes'] / 1e6:,.1f} MB{checked}"
    )
    splits = report["splits"]
    columns: list[str] = list(next(iter(splits.values()), []))
    print_table(["split", *columns], ((name, *row.values()) for name, row in splits.items()))
    print_class_counts(report)
    for key, samples in (("noise", "verified samples"), ("oracle_noise", "training samples with an oracle label")):
        if noise := report[key]:
            print_line(f"{noise['rate']:.1%} of the given labels are wrong among {noise['samples']:,} {samples}.")
    if report["noise"] and report["noise"]["confusions"]:
        print_table(["verified as", "given as", "samples"], (pair.values() for pair in report["noise"]["confusions"]))
    if report["label_version"]:
        print_line(f"These are the labels of version {report['label_version']}.")
    if report["dropped"]:
        print_line(f"{report['dropped']:,} samples are dropped.")
    if report["columns"]:
        print_line(f"The source's other columns: {', '.join(map(as_text, report['columns']))}.")
    if duplicates := report["duplicates"]:
        print_line(
            "{groups:,} images occur more than once, {conflicting:,} of them with conflicting labels (see "
            "duplicates.jsonl). {left_train:,} left train for being in val or test (see leaks.jsonl).".format(
                **duplicates
            )
        )
        if left_val := duplicates.get("left_val", 0):
            print_line(f"{left_val:,} left val for being in test.")
    print_line(
        f"{report['quarantined']:,} files are quarantined"
        + (" (see quarantine.jsonl):" if report["quarantined"] else ".")
    )
    for entry in report["quarantine_examples"]:
        print_line(f"  {as_text(entry['path'])}: {as_text(entry['reason'])}")
