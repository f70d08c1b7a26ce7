"""`fastnoisy audit` on the command line."""

import shlex
from dataclasses import asdict
from typing import Annotated, Any

import fastnoisy
from fastnoisy.cli.arguments import DataFolder, OutFolder, Unprefixed
from fastnoisy.cli.printing import print_line, print_table, show
from fastnoisy.settings import AuditSettings

_MOST_PAIRS = 5


def audit(
    data: DataFolder, out: OutFolder, /, settings: Annotated[AuditSettings, Unprefixed], json: bool = False
) -> None:
    """Find wrong labels, junk, duplicates and poor images, and write a table of them and a page for their review.

    Args:
        data: The data set's folder.
        out: The folder for the tables and the page.
        json: Print one JSON object.
    """

    def print_with_next_step(summary: dict[str, Any]) -> None:
        print_audit(summary)
        print_line(f"For all samples, run: {shlex.join(['fastnoisy', 'review', data, out])}")

    show(fastnoisy.audit(data, out, **asdict(settings)), json, print_with_next_step)


def print_audit(summary: dict[str, Any]) -> None:
    print_line(
        "About {noise_rate:.1%} of the {samples:,} given labels in {split} are wrong. "
        "{suspects:,} suspects are left to review.".format(**summary)
    )
    if found := [(kind.replace("_", " "), count) for kind, count in summary["kinds"].items() if count]:
        print_table(["kind", "samples"], found)
    pairs = summary["alike_classes"]
    for first, second in pairs[:_MOST_PAIRS]:
        print_line(f"The photos labelled {first!r} and {second!r} look the same: one class, or two that are mixed up.")
    if len(pairs) > _MOST_PAIRS:
        print_line(f"--json lists the other {len(pairs) - _MOST_PAIRS:,} such pairs.")
    print_line(f"Review them in {summary['report']}")
