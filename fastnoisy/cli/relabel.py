"""`fastnoisy relabel` on the command line."""

from typing import Annotated, Any

import tyro

import fastnoisy
from fastnoisy.cli.arguments import DataFolder
from fastnoisy.cli.printing import print_line, print_table, show


def relabel(
    data: DataFolder,
    file: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None,
    /,
    undo: bool = False,
    use: int | None = None,
    overrule: bool = False,
    json: bool = False,
) -> None:
    """Apply a review as a new label version. With DATA alone, list the versions.

    Args:
        data: The data set's folder.
        file: The decisions: a table with `path`, and `action` or `label`; or Label Studio's JSON export.
        undo: Go back to the version before the current one.
        use: Make this version the current one; 0 has the original labels.
        overrule: Apply also the decisions that later ones have replaced.
        json: Print one JSON object.
    """
    show(fastnoisy.relabel(data, file, undo=undo, use=use, overrule=overrule), json, print_versions)


def print_versions(history: dict[str, Any]) -> None:
    columns = ["version", "parent", "time", "source", "accepted", "relabelled", "junk", "dropped"]
    original = {"version": 0, "source": "the original labels"}
    print_table(columns, ([version.get(name) for name in columns] for version in [original, *history["versions"]]))
    print_line(f"Version {history['current']} is current.")
