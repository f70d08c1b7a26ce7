"""The Clothing1M layout: two `path label` lists, and lists of the paths in each split."""

from collections.abc import Iterator
from pathlib import Path

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources.listing import Listing, Row, build_listing, open_text

_CLASSES = "category_names_eng.txt"
_GIVEN = "noisy_label_kv.txt"
_VERIFIED = "clean_label_kv.txt"
# A path in several lists goes to the last one, so that val and test images are never trained on.
_KEY_LISTS = {
    "noisy_train_key_list.txt": "train",
    "clean_train_key_list.txt": "train",
    "clean_val_key_list.txt": "val",
    "clean_test_key_list.txt": "test",
}


def find_annotations(source: Path) -> Path | None:
    """Return the folder with the lists, if `source` has this layout."""
    for folder in (source, source / "annotations"):
        if any((folder / name).is_file() for name in (_GIVEN, _VERIFIED, *_KEY_LISTS)):
            return folder
    return None


def read(source: Path, annotations: Path) -> Listing:
    key_lists = [name for name in _KEY_LISTS if (annotations / name).is_file()]
    needed = {_CLASSES, *(_GIVEN if name.startswith("noisy") else _VERIFIED for name in key_lists)}
    missing = sorted(name for name in needed if not (annotations / name).is_file())
    if missing or not key_lists:
        raise FastnoisyError(f"{annotations} looks like Clothing1M, but lacks {(missing or list(_KEY_LISTS))[0]}.")
    classes = [line for _, line in _lines(annotations / _CLASSES)]
    if len(set(classes)) < len(classes):
        raise FastnoisyError(f"{annotations / _CLASSES} names a class twice. Give each class its own name.")
    given, verified = (_read_labels(annotations / name, classes) for name in (_GIVEN, _VERIFIED))
    splits = {key: _KEY_LISTS[name] for name in key_lists for _, key in _lines(annotations / name)}
    rows = (Row(key, split, given.get(key), verified.get(key)) for key, split in splits.items())
    return build_listing(source, source, rows, classes)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        yield from ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())


def _read_labels(path: Path, classes: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for number, line in _lines(path) if path.is_file() else ():
        *key, label = line.rsplit(maxsplit=1)
        if not key or not label.isdecimal() or int(label) >= len(classes):
            raise FastnoisyError(
                f"{path}, line {number}: expected a path and a class from 0 to {len(classes) - 1}, found {line!r}."
            )
        if labels.setdefault(key[0], classes[int(label)]) != classes[int(label)]:
            raise FastnoisyError(f"{path}, line {number}: {key[0]} has another label on an earlier line. Keep one.")
    return labels
