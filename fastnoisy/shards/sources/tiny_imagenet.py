"""Tiny ImageNet: train/CLASS/images, val/images with val_annotations.txt, and test/images with no labels."""

import posixpath

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources import lists
from fastnoisy.shards.sources.listing import Columns, Draft, Listing, refuse_columns
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.rows import Row, Rows
from fastnoisy.shards.sources.walking import find_images, unnamed
from fastnoisy.storage.urls import Place


def read(source: Place, columns: Columns, workers: int) -> Listing | None:
    annotations = source / "val" / "val_annotations.txt"
    if not annotations.is_file():
        return None
    refuse_columns(source, columns)
    images = find_images(source)
    rows = [
        Row(path, "train", path.split("/")[1]) for path in images if path.startswith("train/") and path.count("/") > 1
    ]
    rows += [Row(path, "test", None) for path in images if path.startswith("test/")]
    # Many people have moved the val images into class folders, for torchvision's ImageFolder.
    paths = {posixpath.basename(path): path for path in images if path.startswith("val/")}
    for number, line in lists.lines(annotations):
        name, *fields = line.split()
        if not fields:
            raise FastnoisyError(f"{annotations}, line {number}: expected a file's name and its class, found {line!r}.")
        rows.append(Row(paths.get(name, f"val/images/{name}"), "val", fields[0]))
    return Draft(Rows.of(rows), "Tiny ImageNet").build(Files(source), unnamed(images, (row.key for row in rows)))
