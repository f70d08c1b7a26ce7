"""WebVision 1.0 and 2.0: `path label` lists of training images under info/, and a verified val list."""

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources import lists
from fastnoisy.shards.sources.listing import Columns, Draft, Listing, refuse_columns
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.rows import Row, Rows
from fastnoisy.shards.sources.walking import images_near, unnamed
from fastnoisy.storage.files import entries
from fastnoisy.storage.urls import Place

_VAL_LIST = "val_filelist.txt"
_TRIED_NAMES = 20
"""Of the val list, to find their folder even if some images are missing."""


def read(source: Place, columns: Columns, workers: int) -> Listing | None:
    info = source / "info"
    present = entries(info)
    if not (names := sorted(name for name in present if name.startswith("train_filelist") and name.endswith(".txt"))):
        return None
    refuse_columns(source, columns)
    classes = lists.class_names(info / "synsets.txt") if "synsets.txt" in present else None
    # Of two lists that have a path, the later counts.
    train = Rows.joined(lists.labels(info / name, classes) for name in reversed(names)).without_repeats()
    rows = Rows.joined([train, Rows.of(_val_rows(source, classes))])
    return Draft(rows, "WebVision", classes).build(Files(source), unnamed(images_near(source, rows.keys), rows.keys))


def _val_rows(source: Place, classes: list[str] | None) -> list[Row]:
    """Version 1.0 has val_images_256. Version 2.0 has val_images_resized, and its list is a download of its own."""
    folders = sorted(name for name, size in entries(source).items() if size is None and name.startswith("val"))
    places = [source / "info", source, *(source / name for name in folders)]
    if (listing := next((place / _VAL_LIST for place in places if (place / _VAL_LIST).is_file()), None)) is None:
        if folders:
            raise FastnoisyError(f"{source} has {folders[0]}, and no labels for it. Put WebVision's {_VAL_LIST} there.")
        return []
    verified = lists.labels_by_path(listing, classes)
    tried = list(verified)[:_TRIED_NAMES]
    folders.sort(key=lambda name: name != "val_images_256")  # which comes before the full-size val_images
    for prefix in (*(f"{name}/" for name in folders), ""):
        if any(Files(source).has(prefix + name) for name in tried):
            return [Row(prefix + name, "val", None, label) for name, label in verified.items()]
    raise FastnoisyError(
        f"The images of {listing} are not in {source}. Unpack val_images_256 or val_images_resized there. "
        "To do without val, move the list away."
    )
