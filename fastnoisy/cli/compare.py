"""`fastnoisy compare` on the command line."""

from typing import Annotated, Any

import tyro

import fastnoisy
from fastnoisy.cli.eval import print_left_out
from fastnoisy.cli.printing import as_text, print_line, print_table, show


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
    def spread(value: dict[str, Any] | None) -> str | None:
        if value is None:
            return None
        return f"{value['mean']:.1%}" + ("" if value["deviation"] is None else f" ±{100 * value['deviation']:.1f}")

    print_line(f"Accuracy on {result['split']}, with the standard deviation over seeds:")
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
    print_table(["method", "seeds", "best", "last", "with label", "memorised", "minutes", "given/verified"], rows)
    for row in result["rows"]:
        other = (
            f" On the {row['other_labels']} labels, the best weights get {spread(row['other'])}."
            if row["other"]
            else ""
        )
        print_line(f"{as_text(row['name'])}: {row['samples']:,} samples, on the {row['labels']} labels.{other}")
        print_left_out(row["left_out"], "  ")
    print_line(f"The curves, confusions and features are in {result['page']}.")
