"""Sources of labelled images, one file to a layout."""

from pathlib import Path

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources import clothing1m, folders, table
from fastnoisy.shards.sources.listing import Listing


def read_source(source: Path, label_column: str | None, true_label_column: str | None) -> Listing:
    """Read a named table, or a folder in the layout that its files show."""
    if source.is_file():
        return table.read(source, label_column, true_label_column)
    if not source.is_dir():
        raise FastnoisyError(f"The source {source} does not exist. Name a folder of images or a CSV label table.")
    if label_column or true_label_column:
        raise FastnoisyError(f"Label columns belong to a table, and {source} is a folder. Name the table's file.")
    if annotations := clothing1m.find_annotations(source):
        return clothing1m.read(source, annotations)
    return folders.read(source)
