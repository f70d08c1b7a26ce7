"""`fastnoisy compare` on the command line."""

from typing import Annotated, Any

import tyro

import fastnoisy
from fastnoisy.cli.printing import as_text, print_line, print_table, show
from fastnoisy.reports import wording


def compare(
    runs: Annotated[list[str], tyro.conf.arg(metavar="RUN...")],
    /,
    data: str | None = None,
    out: str = "compare.html",
    json: bool = False,
) -> None:
    """Print a table of finished runs, and write a page with their curves, confusions and features.

    Args:
        runs: The runs' folders. Those that differ only in their seed are averaged.
        data: A data set other than the runs' own, or their own in a new place.
        out: The page to write.
        json: Print one JSON object.
    """
    show(fastnoisy.compare(*runs, data=data, out=out), json, print_comparison)


def print_comparison(result: dict[str, Any]) -> None:
    print_line(f"Accuracy on {result['split']}, with the standard deviation over seeds:")
    keys = ("best", "last", "macro_f1", "with_given_label", "memorised")
    rows = (
        (
            row["name"] + (" (best)" if row["is_best"] else ""),
            len(row["runs"]),
            *(wording.spread(row[key]) for key in keys),
            f"{row['minutes']['mean']:.1f}",
        )
        for row in result["rows"]
    )
    print_table(["method", "seeds", "best epoch", "last epoch", "macro f1", "with label", "memorised", "minutes"], rows)
    for row in result["rows"]:
        print_line(f"{as_text(row['name'])}: {', '.join(map(as_text, row['runs']))}")
        print_line("  " + " ".join(wording.basis(row)))
    if not result["same_samples"]:
        print_line(wording.NOT_COMPARABLE)
    print_line(f"The curves, confusions and features are in {result['page']}.")
