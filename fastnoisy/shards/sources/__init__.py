"""Sources of labelled images, one file to a layout."""

import math
import re

from braceexpand import braceexpand

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources import (
    animal10n,
    cifar,
    clothing1m,
    controlled_web_labels,
    folders,
    food101n,
    mnist,
    table,
    web_tars,
    webvision,
)
from fastnoisy.shards.sources.listing import Columns, Listing, refuse_columns
from fastnoisy.storage.urls import Place, locate

MAX_TARS = 1_000_000
_LAYOUTS = (clothing1m, webvision, controlled_web_labels, food101n, mnist, cifar, animal10n)
"""Each has `read(source, columns, workers)`, which returns None for a folder that is not in its layout."""


def read_source(source: Place, columns: Columns, workers: int = 1) -> Listing:
    """Read a named table, tars, or a folder in the layout that its files show."""
    listing = _read(source, columns, workers)
    if not len(listing.keys):
        cause = " {}: {}.".format(*listing.rejected[0]) if listing.rejected else ""
        raise FastnoisyError(f"{source} lists no image with a label.{cause}")
    return listing


def _read(source: Place, columns: Columns, workers: int) -> Listing:
    if source.is_dir():
        for layout in _LAYOUTS:
            if (listing := layout.read(source, columns, workers)) is not None:
                return listing
        if tars := web_tars.find_tars(source):
            return web_tars.read(source, tars, columns, workers)
        refuse_columns(source, columns)
        return folders.read(source)
    if source.name.casefold().endswith(web_tars.TAR_ENDINGS):
        return web_tars.read(source, expand_tars(source), columns, workers)
    if source.is_file():
        return table.read(source, columns)
    raise FastnoisyError(f"The source {source} does not exist. Name a folder of images, a label table or tars.")


def expand_tars(pattern: Place) -> list[Place]:
    if pattern.is_file():
        return [pattern]
    try:
        if _count_names(str(pattern)) <= MAX_TARS:
            return [locate(name) for name in braceexpand(str(pattern))]
    except ValueError:
        raise FastnoisyError(f"The braces in {pattern} are not balanced. Write data-{{000..127}}.tar.") from None
    raise FastnoisyError(f"{pattern} names more tars than the limit of {MAX_TARS}.")


def _count_names(pattern: str) -> int:
    """Count from the innermost braces outwards, since braceexpand lists every range before it yields a name."""

    def product(text: str) -> int:
        return math.prod(map(int, re.findall(r"\0(\d+)\0", text)))

    def count(braces: re.Match[str]) -> str:
        total = sum(map(product, braces[1].split(",")))
        if ends := re.fullmatch(r"(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?", braces[1]):
            first, last = (ord(end) if end.isalpha() else int(end) for end in ends.group(1, 2))
            total = abs(last - first) // (int(ends[3] or 1) or 1) + 1
        return f"\0{total}\0"

    pattern = re.sub(r"\\.", "_", pattern)
    found = 1
    while found:
        pattern, found = re.subn(r"\{([^{}]*)\}", count, pattern)
    return product(pattern)
