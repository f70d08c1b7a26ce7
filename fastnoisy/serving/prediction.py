"""`fastnoisy predict`: classes and probabilities for files, folders, tables and shards."""

import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
import torch

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.loading.images import ImageList
from fastnoisy.loading.order import centre_plan
from fastnoisy.loading.torchvision_decoder import TorchvisionDecoder
from fastnoisy.ownership import Output, peek, single_file
from fastnoisy.processes import usable_cores
from fastnoisy.serving.inputs import Item, list_inputs
from fastnoisy.shards.images import StoredImage, UnusableImageError, prepare_image
from fastnoisy.spreadsheets import write_rows
from fastnoisy.training.hardware import keep_freed_memory
from fastnoisy.training.trained import Trained, pixels_of
from fastnoisy.urls import PathLike, Place, locate

_TOP = 5
_BATCH = 64
_HEADER = re.compile(rb"(\xef\xbb\xbf)?path,label,probability,given_label_used,error[,\r\n]")


def predict(
    run: PathLike,
    inputs: PathLike | Sequence[PathLike],
    *,
    out: PathLike | None = None,
    checkpoint: str = "best",
    use_given_label: bool = False,
) -> list[dict[str, Any]]:
    """Return a row for each image, and write them to the CSV file `out` if there is one.

    A prediction comes from the image alone. With `use_given_label`, a table's or data set's label goes into it too.
    """
    rows = list((predictor := Predictor.load(run, inputs, checkpoint, out, use_given_label)).rows())
    if out is not None:
        predictor.write(iter(rows), out)
    return rows


@dataclass(frozen=True)
class Predictor:
    trained: Trained
    items: list[Item]

    @classmethod
    def load(
        cls,
        run: PathLike,
        inputs: PathLike | Sequence[PathLike],
        checkpoint: str,
        out: PathLike | None,
        use_given_label: bool = False,
    ) -> "Predictor":
        places = [locate(place) for place in (inputs if isinstance(inputs, list | tuple) else [inputs])]  # type: ignore[arg-type]
        if out is not None and locate(out).resolve() in [place.resolve() for place in places]:
            raise FastnoisyError(f"{out} is an input too. Choose another --out.")
        if out is not None:
            _output(locate(out))
        trained, items = Trained.load(run, checkpoint), [item for place in places for item in list_inputs(place)]
        if trained.cluster.size > 1:
            raise FastnoisyError("`predict` runs in one process. Start it without torchrun.")
        if not use_given_label:
            return cls(trained, [item._replace(given=None) for item in items])
        if not trained.method.reads_given_label:
            method = trained.method.settings.method
            raise FastnoisyError(f"A run of {method} predicts from the image alone. Leave out --use-given-label.")
        if all(item.given is None for item in items):
            raise FastnoisyError("--use-given-label needs given labels: a data set, or a table with a `label` column.")
        known = {None, *trained.classes}
        if odd := next((item for item in items if item.given not in known), None):
            raise FastnoisyError(f"The given label of {odd.path}: {unknown('class', odd.given or '', trained.classes)}")
        return cls(trained, items)

    @property
    def columns(self) -> list[str]:
        runners_up = range(2, min(_TOP, len(self.trained.classes)) + 1)
        more = [f"{name}_{rank}" for rank in runners_up for name in ("label", "probability")]
        return ["path", "label", "probability", "given_label_used", "error", *more]

    def write(self, rows: Iterator[dict[str, Any]], out: PathLike | None) -> None:
        """Write CSV to a file, or to stdout."""

        def emit(file: TextIO) -> None:
            write_rows(file, self.columns, (list(row.values()) for row in rows))

        if out is None:
            emit(sys.stdout)
            return
        path = locate(out)
        with (
            _output(path).replacing([path.name]) as stage,
            (stage / path.name).open("w", encoding="utf-8", newline="") as file,
        ):
            emit(file)

    def rows(self) -> Iterator[dict[str, Any]]:
        keep_freed_memory()
        with ThreadPoolExecutor(usable_cores()) as pool:
            for start in range(0, len(self.items), _BATCH):
                items = self.items[start : start + _BATCH]
                with warnings.catch_warnings(action="ignore"):  # Pillow's, about odd metadata
                    images = list(pool.map(_prepare, items))
                usable = [
                    (item, image) for item, image in zip(items, images, strict=True) if not isinstance(image, str)
                ]
                results = iter(self._classify(*map(list, zip(*usable, strict=True))) if usable else ())
                for item, image in zip(items, images, strict=True):
                    values = {"error": image} if isinstance(image, str) else next(results)
                    yield (
                        dict.fromkeys(self.columns)
                        | {"path": item.path.encode(errors="backslashreplace").decode()}
                        | values
                    )

    @torch.no_grad()
    def _classify(self, items: list[Item], stored: list[StoredImage]) -> list[dict[str, Any]]:
        trained, images = self.trained, ImageList([item.path for item in items], stored)
        method, numbers = trained.method, {name: number for number, name in enumerate(trained.classes)}
        plan = centre_plan(images, np.arange(len(items)), method.settings.eval_crop, trained.position.image_size)
        decoder = TorchvisionDecoder(images, pixels_of(method, trained.cluster), usable_cores())
        logits = method.module.classify(decoder.decode(plan))
        used = [item.given if method.reads_given_label else None for item in items]
        given = torch.tensor([-1 if name is None else numbers[name] for name in used], device=logits.device)
        logits = torch.where(given[:, None] >= 0, method.predict_with_label(logits, given.clamp(min=0)), logits)
        top, rows = logits.softmax(1).topk(min(_TOP, len(numbers))), []
        for name, labels, probabilities in zip(used, top.indices.tolist(), top.values.tolist(), strict=True):
            rows.append({"given_label_used": name})
            for rank, (label, probability) in enumerate(zip(labels, probabilities, strict=True), 1):
                suffix = f"_{rank}" if rank > 1 else ""
                rows[-1] |= {f"label{suffix}": trained.classes[label], f"probability{suffix}": round(probability, 6)}
        return rows


def _output(path: Place) -> Output:
    return single_file(path, "predict", lambda file: bool(_HEADER.match(peek(file))), may_hold_edits=True)


def _prepare(item: Item) -> StoredImage | str:
    try:
        return prepare_image(item.read())
    except UnusableImageError as error:
        return str(error)
