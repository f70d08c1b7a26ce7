"""Food-101N: a list of `class/name`, and lists that say of some whether the class is right."""

from fastnoisy.shards.sources import lists
from fastnoisy.shards.sources.listing import Columns, Draft, Listing, refuse_columns
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.rows import Row, Rows
from fastnoisy.shards.sources.walking import images_near, unnamed
from fastnoisy.storage.files import entries
from fastnoisy.storage.texts import Texts
from fastnoisy.storage.urls import Place

_HEADER = "class_name"


def read(source: Place, columns: Columns, workers: int) -> Listing | None:
    meta = source / "meta"
    if "imagelist.tsv" not in (present := entries(meta)):
        return None
    refuse_columns(source, columns)
    checks = {name: ("train", "") for _, name in lists.lines(meta / "imagelist.tsv") if not name.startswith(_HEADER)}
    for split in ("train", "val"):
        if (file := f"verified_{split}.tsv") in present:
            flags = lists.labels_by_path(meta / file, ["wrong", "right"], header=_HEADER)
            checks |= {name: (split, flag) for name, flag in flags.items()}
    rows, rejected = [], []
    for name, (split, flag) in checks.items():
        key = f"images/{name}"
        label = name.partition("/")[0]
        if flag == "wrong":
            rejected.append((key, "its label is verified as wrong, and the right one is unknown"))
        else:
            rows.append(Row(key, split, label, label if flag == "right" else None))
    keys = Texts.of(f"images/{name}" for name in checks)
    draft = Draft(Rows.of(rows), "Food-101N", rejected=rejected)
    return draft.build(Files(source), unnamed(images_near(source, keys), keys))
