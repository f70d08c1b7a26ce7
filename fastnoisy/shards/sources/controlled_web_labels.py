"""Controlled Noisy Web Labels (Mini-ImageNet, Stanford Cars): a `name label` list under split/ for each noise level."""

import posixpath

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.sources import lists
from fastnoisy.shards.sources.listing import Columns, Draft, Listing, refuse_columns
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.rows import Row, Rows
from fastnoisy.shards.sources.walking import find_images, unnamed
from fastnoisy.storage.files import entries
from fastnoisy.storage.urls import Place

_CLEAN = "clean_validation"


def read(source: Place, columns: Columns, workers: int) -> Listing | None:
    present = entries(source / "split")
    if not (levels := sorted(name for name in present if name.startswith(("red_noise_nl_", "blue_noise_nl_")))):
        return None
    refuse_columns(source, columns._replace(given=None))
    if not columns.given and len(levels) > 1:
        raise FastnoisyError(f"{source} has several noise levels. Pick one with --label-column: {', '.join(levels)}.")
    if (level := columns.given or levels[0]) not in levels:
        raise unknown("noise level", level, levels)
    # The lists have bare names, and the images come from several downloads, which people arrange differently.
    paths = {posixpath.basename(path): path for path in find_images(source)}
    given = lists.labels_by_path(source / "split" / level, None)
    verified = lists.labels_by_path(source / "split" / _CLEAN, None) if _CLEAN in present else {}
    rows = [Row(paths.get(name, name), "train", label) for name, label in given.items() if name not in verified]
    rows += [Row(paths.get(name, name), "test", None, label) for name, label in verified.items()]
    return Draft(Rows.of(rows), f"Controlled Noisy Web Labels, {level}").build(
        Files(source), unnamed(paths.values(), (row.key for row in rows))
    )
