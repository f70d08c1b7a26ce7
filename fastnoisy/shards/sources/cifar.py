"""CIFAR-10 and CIFAR-100 in their Python or binary form, with the CIFAR-N labels where those lie beside them."""

import codecs
import io
import pickle
from typing import Any, NamedTuple

import numpy as np

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.sources import lists
from fastnoisy.shards.sources.listing import Columns, Draft, Listing
from fastnoisy.shards.sources.origins import Arrays
from fastnoisy.shards.sources.rows import Row, Rows
from fastnoisy.storage.files import entries
from fastnoisy.storage.urls import Place


class _Edition(NamedTuple):
    folders: tuple[str, str]
    train: tuple[str, ...]
    test: str
    meta: str
    names_text: str
    prefix: str
    """Of the fields in the pickles."""
    human: str
    label_sets: dict[str, str]


_EDITIONS = (
    _Edition(
        ("cifar-10-batches-py", "cifar-10-batches-bin"),
        tuple(f"data_batch_{number}" for number in range(1, 6)),
        "test_batch",
        "batches.meta",
        "batches.meta.txt",
        "",
        "CIFAR-10_human.pt",
        {"aggregate": "aggre_label", "worst": "worse_label"} | {f"random{n}": f"random_label{n}" for n in (1, 2, 3)},
    ),
    _Edition(
        ("cifar-100-python", "cifar-100-binary"),
        ("train",),
        "test",
        "meta",
        "fine_label_names.txt",
        "fine_",
        "CIFAR-100_human.pt",
        {"noisy": "noisy_label"},
    ),
)
_PIXELS = 3 * 32 * 32
# All that a pickle of arrays needs. Anything else that it names could run code.
_RECONSTRUCT = np.empty(0).__reduce__()[0]
_ALLOWED: dict[str, Any] = {
    "numpy.core.multiarray._reconstruct": _RECONSTRUCT,
    "numpy._core.multiarray._reconstruct": _RECONSTRUCT,
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "_codecs.encode": codecs.encode,
}


def read(source: Place, columns: Columns, workers: int) -> Listing | None:
    top = entries(source)
    for edition in _EDITIONS:
        for folder in (source, *(source / name for name in edition.folders if name in top)):
            files = {name for name, size in entries(folder).items() if size is not None}
            for ending, meta in (("", edition.meta), (".bin", edition.names_text)):
                if {edition.train[0] + ending, meta} <= files:
                    return _read(source, folder, edition, ending, columns)
    return None


def _read(source: Place, folder: Place, edition: _Edition, ending: str, columns: Columns) -> Listing:
    try:
        if ending:
            classes = lists.class_names(folder / edition.names_text)
        else:
            classes = _unpickle(folder / edition.meta)[f"{edition.prefix}label_names"]
        parts = [_read_batch(folder / (name + ending), edition) for name in (*edition.train, edition.test)]
        pixels = np.concatenate([part[0] for part in parts]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        truth = [classes[label] for part in parts for label in part[1]]
    except (KeyError, IndexError, TypeError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise FastnoisyError(f"{folder} looks like CIFAR, but cannot be read: {error}. Download it again.") from None
    count = len(truth) - len(parts[-1][1])

    def column(name: str | None) -> list[str] | list[None]:
        if name in (None, "original"):
            return truth[:count] if name else [None] * count
        if name not in edition.label_sets:
            raise unknown("label set", name or "", ["original", *edition.label_sets])
        path = next((p for p in (source / edition.human, folder / edition.human) if p.is_file()), None)
        if path is None:
            raise FastnoisyError(f"The {name} labels are in CIFAR-N's {edition.human}. Put that file in {source}.")
        human = _load_human(path)
        if [classes[label] for label in human["clean_label"]] != truth[:count]:
            raise FastnoisyError(f"{path} does not list the images of {folder} in their order.")
        return [classes[label] for label in human[edition.label_sets[name]]]

    is_noisy = columns.given not in (None, "original")
    oracle = columns.oracle or ("original" if is_noisy and not columns.verified else None)
    labels = zip(column(columns.given or "original"), column(columns.verified), column(oracle), strict=True)
    rows = [Row(f"train/{n:05d}", "train", *three, place=n) for n, three in enumerate(labels)]
    rows += [Row(f"test/{n:05d}", "test", None, label, place=count + n) for n, label in enumerate(truth[count:])]
    return Draft(Rows.of(rows), f"CIFAR-{len(classes)}", classes).build(Arrays(np.ascontiguousarray(pixels, np.uint8)))


def _read_batch(path: Place, edition: _Edition) -> tuple[np.ndarray, list[int]]:
    if not path.name.endswith(".bin"):
        batch = _unpickle(path)
        labels = batch[f"{edition.prefix}labels"]
        return np.reshape(batch["data"], (len(labels), _PIXELS)), labels
    header = 2 if edition.prefix else 1  # CIFAR-100 has the coarse label first
    records = np.frombuffer(path.read_bytes(), np.uint8).reshape(-1, header + _PIXELS)
    return records[:, header:], records[:, header - 1].tolist()


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which could run code")
        return _ALLOWED[f"{module}.{name}"]


def _unpickle(path: Place) -> Any:
    return _ArrayUnpickler(io.BytesIO(path.read_bytes()), encoding="latin1").load()


def _load_human(path: Place) -> Any:
    import torch

    kinds = [type(np.dtype(kind)) for kind in (np.int64, np.int32, np.uint8)]
    try:
        with torch.serialization.safe_globals([*((value, name) for name, value in _ALLOWED.items()), *kinds]):
            return torch.load(io.BytesIO(path.read_bytes()), weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise FastnoisyError(f"{path} is damaged, or holds more than arrays. Download it again.") from None
