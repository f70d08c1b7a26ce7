"""The papers' tables, with our figures beside theirs. The same command goes on where it stopped.

    python -m benchmarks.papers DATA OUT [--tables NAME...] [--rows REGEX...] [--size SIZE] [--print-only]

DATA holds the folders cifar10n, cifar100 and clothing. A row whose source is absent is printed as "not run".

    full      the papers' networks on all images. It is the default on a GPU
    reduced   fewer images, smaller networks and fewer epochs, as each row says. It is the default on a CPU
    tiny      checks the logic
"""

import argparse
import re
from pathlib import Path
from typing import Any

import torch

from benchmarks.papers import noise_rates
from benchmarks.papers.runs import Row, Workspace
from benchmarks.papers.tables import SIZES, Table, tables
from fastnoisy.settings import resolve

_NOISE_RATES = "noise-rates"


def describe(row: Row) -> str:
    verified = f", {row.data.verified:.0%} verified" if row.data.verified else ""
    return f"{row.data.noise or 'given labels'}{verified}: {row.name}"


def describe_size(row: Row) -> str:
    options = dict(row.options)
    settings = resolve(options.pop("recipe", None), options)
    side = f" at {settings.image_size} px" if settings.image_size else ""
    return f"{settings.model}{side}, {row.data.train:,} images x {settings.epochs}"


def cell(column: str, figures: dict[str, Any] | None, paper: dict[str, float]) -> str:
    ours = "not run" if figures is None else f"{figures[column]:.1f}" if column in figures else ""
    return f"{ours} (paper: {paper[column]:.1f})" if column in paper else ours


def print_markdown(title: str, header: list[str], lines: list[list[str]]) -> None:
    print(f"\n## {title}\n")
    for line in [header, ["---"] * len(header), *lines]:
        print(f"| {' | '.join(line)} |")


def print_table(table: Table, workspace: Workspace) -> None:
    lines = []
    for row in table.rows:
        cells = [cell(column, workspace.figures(row), row.paper) for column in table.columns]
        lines.append([describe(row), describe_size(row), *cells])
    print_markdown(table.title, ["run", "size", *table.columns], lines)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    names = [*tables("full"), _NOISE_RATES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--answers", type=Path, help="the clothing photos' true labels; DATA/clothing-answers.csv")
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    parser.add_argument("--rows", nargs="+", default=[""], help="run only the rows whose first column matches one")
    parser.add_argument("--size", choices=SIZES, default="full" if torch.cuda.is_available() else "reduced")
    parser.add_argument("--print-only", action="store_true")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    sources = {
        "cifar10": options.data / "cifar10n/labels.csv",
        "cifar10n": options.data / "cifar10n/labels.csv",
        "cifar100": options.data / "cifar100/labels.csv",
        "clothing": options.data / "clothing/labels.csv",
        "fashion": options.fashion_mnist,
    }
    workspace = Workspace(sources, options.out / options.size)
    for name, table in tables(options.size).items():
        if name not in options.tables:
            continue
        for row in table.rows:
            is_wanted = not options.print_only and any(re.search(pattern, describe(row)) for pattern in options.rows)
            if is_wanted and workspace.has_source(row.data):
                workspace.finish(row)
        print_table(table, workspace)
    if _NOISE_RATES in options.tables:
        answers = options.answers or options.data / "clothing-answers.csv"
        found = noise_rates.measure(workspace, answers, options.size, runs=not options.print_only)
        columns = ["estimated noise", "true noise"]
        lines = [[name, *(cell(column, figures, {}) for column in columns)] for name, figures in found.items()]
        print_markdown("The noise rate, from a pretrained backbone's posterior", ["data", *columns], lines)


if __name__ == "__main__":
    main()
