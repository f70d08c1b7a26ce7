"""`fastnoisy audit` on the command line."""

from dataclasses import asdict
from typing import Annotated, Any

import fastnoisy
from fastnoisy.cli.arguments import DataFolder, OutFolder, Unprefixed
from fastnoisy.cli.printing import print_line, show
from fastnoisy.settings import AuditSettings


def audit(
    data: DataFolder, out: OutFolder, /, settings: Annotated[AuditSettings, Unprefixed], json: bool = False
) -> None:
    """Find the wrong training labels, and write a table of them and a page for their review.

    Args:
        data: The data set's folder.
        out: The folder for the table, the page and the cached features.
        json: Print one JSON object.
    """
    show(fastnoisy.audit(data, out, **asdict(settings)), json, print_audit)


def print_audit(summary: dict[str, Any]) -> None:
    print_line(
        "About {noise_rate:.1%} of the {samples:,} given training labels are wrong, and {flagged:,} are flagged.\n"
        "Review them in {report}".format(**summary)
    )
