"""Class folders: SOURCE/CLASS/..., or SOURCE/SPLIT/CLASS/..."""

import unicodedata
from collections import defaultdict

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import SPLITS
from fastnoisy.shards.sources.listing import SPLIT_NAMES, Listing, Row, build_listing
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.walking import find_images
from fastnoisy.storage.files import entries
from fastnoisy.storage.urls import Place


def read(source: Place) -> Listing:
    paths = [path for path in find_images(source) if "/" in path]
    top = {path.partition("/")[0] for path in paths}
    splits = {name for name in top if name.casefold() in SPLIT_NAMES}
    others = sorted(top - splits)
    # A class may be called "train", as in CIFAR-100. A split's folder has folders in it.
    if others and (deep := next((p for p in paths if p.count("/") > 1 and p.partition("/")[0] in splits), None)):
        raise FastnoisyError(
            f"{source} mixes split folders ({deep.partition('/')[0]}) with others ({others[0]}). "
            "Move the others away, or name the folder that holds the class folders."
        )
    rows = []
    for path in paths:
        first, second, *rest = path.split("/", 2)
        if not others and not rest:
            raise FastnoisyError(f"{source / path} is in no class folder. Move it into one. {_table_hint(source)}")
        rows.append(Row(path, "train", first) if others else Row(path, SPLIT_NAMES[first.casefold()], second))
    if not rows:
        raise FastnoisyError(f"{source} has no class folders with images in them. {_table_hint(source)}")
    if len({row.given for row in rows}) == 1 and _tables(source):
        raise FastnoisyError(f"{source} has only one class folder, {rows[0].given!r}. {_table_hint(source)}")
    names = _class_names({(row.split, row.given or "") for row in rows})
    if any(folder != name for folder, name in names.items()):
        rows = [row._replace(given=names[row.given or ""]) for row in rows]
    return build_listing(Files(source), rows)


def _class_names(folders: set[tuple[str, str]]) -> dict[str, str]:
    """Take (split, folder name) pairs, and return each name's class.

    Names that differ only in Unicode form, spaces or letter case are one class, spelt as in train. Only where a split
    has both `A` and `a`, as a set of letters does, is the case kept.
    """
    tidy = {name: " ".join(unicodedata.normalize("NFC", name).split()) or name for _, name in folders}
    spellings: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for split, name in folders:
        spellings[tidy[name].casefold()][split].add(tidy[name])
    classes = {}
    for name, spelling in tidy.items():
        by_split = spellings[spelling.casefold()]
        keeps_case = any(len(names) > 1 for names in by_split.values())
        classes[name] = spelling if keeps_case else min(by_split[min(by_split, key=SPLITS.index)])
    return classes


def _tables(source: Place) -> list[str]:
    return sorted(name for name in entries(source) if name.casefold().endswith((".csv", ".tsv", ".jsonl", ".parquet")))


def _table_hint(source: Place) -> str:
    table = source / next(iter(_tables(source)), "labels.csv")
    return f"To read labels from a table, name it: fastnoisy shard {table} DATA"
