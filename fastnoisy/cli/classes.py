"""`fastnoisy classes` on the command line."""

from typing import Annotated, Any

import tyro

import fastnoisy
from fastnoisy.cli.arguments import DataFolder
from fastnoisy.cli.inspect import print_class_counts
from fastnoisy.cli.printing import print_line, show

_LIST_FLAGS = ("--merge", "--junk", "--add", "--unlabelled")


def classes(
    data: DataFolder,
    /,
    merge: Annotated[tuple[str, ...], tyro.conf.arg(metavar="OLD=NEW...")] = (),
    junk: Annotated[tuple[str, ...], tyro.conf.arg(metavar="LABEL...")] = (),
    add: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME...")] = (),
    undo: bool = False,
    json: bool = False,
) -> None:
    """Merge, junk or add classes, as a new label version. With DATA alone, list the classes.

    Args:
        data: The data set's folder.
        merge: Merge classes, or rename one.
        junk: Classes whose images are from now on in no class.
        add: New classes, which a review or an append can then fill.
        undo: Go back to the label version before the current one.
        json: Print one JSON object.
    """
    show(fastnoisy.classes(data, merge=merge, junk=junk, add=add, undo=undo), json, _print_classes)


def _print_classes(report: dict[str, Any]) -> None:
    print_class_counts(report)
    junk = sum(split.get("junk", 0) for split in report["splits"].values())
    print_line(
        f"Label version {report['label_version']} has {len(report['classes']):,} classes and {junk:,} junk images."
    )


def join_repeated_lists(arguments: list[str]) -> list[str]:
    """Turn `--junk a --junk b` into `--junk a b`. The parser would keep the last one alone, without a word."""
    parts: list[list[str]] = [[]]
    lists: dict[str, list[str]] = {}
    current = parts[0]
    for argument in arguments:
        flag, has_value, value = argument.partition("=")
        if flag in _LIST_FLAGS:
            if flag not in lists:
                lists[flag] = [flag]
                parts.append(lists[flag])
            current = lists[flag]
            current += [value] if has_value else []
        elif argument.startswith("--"):
            current = [argument]
            parts.append(current)
        else:
            current.append(argument)
    return [argument for part in parts for argument in part]
