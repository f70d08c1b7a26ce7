"""WebVision: `path label` lists under info/, one for each search engine, and a verified val list."""

from fastnoisy.shards.sources import lists
from fastnoisy.shards.sources.listing import Columns, Listing, Row, build_listing, refuse_columns
from fastnoisy.shards.sources.origins import Files
from fastnoisy.storage.files import entries
from fastnoisy.storage.urls import Place


def read(source: Place, columns: Columns, workers: int) -> Listing | None:
    info = source / "info"
    present = entries(info)
    if not (names := sorted(name for name in present if name.startswith("train_filelist") and name.endswith(".txt"))):
        return None
    refuse_columns(source, columns)
    classes = lists.class_names(info / "synsets.txt") if "synsets.txt" in present else None
    given = {key: label for name in names for key, label in lists.labels(info / name, classes).items()}
    rows = [Row(key, "train", label) for key, label in given.items()]
    if "val_filelist.txt" in present:
        verified = lists.labels(info / "val_filelist.txt", classes)
        rows += [Row(f"val_images_256/{name}", "val", None, label) for name, label in verified.items()]
    return build_listing(Files(source), rows, classes)
