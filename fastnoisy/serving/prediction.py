"""`fastnoisy predict`: classes and probabilities for files, folders, tables and shards."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TextIO

import torch

from fastnoisy.distributed.devices import keep_freed_memory
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.loading.choice import choose_for_pass
from fastnoisy.loading.loader import Loader, choose_decoder
from fastnoisy.serving.arrivals import Arrivals
from fastnoisy.serving.in_memory import InMemory, is_in_memory, items_in_memory
from fastnoisy.serving.inputs import Item, list_inputs
from fastnoisy.storage.csv_writing import write_rows
from fastnoisy.storage.ownership import Output, peek, single_file
from fastnoisy.storage.urls import PathLike, Place, locate
from fastnoisy.training.building import pixels_of
from fastnoisy.training.evaluation import classifier_pass
from fastnoisy.training.trained import Trained

_TOP = 5
_BATCH = {"cpu": 64, "cuda": 256}
"""Enough to keep the cores, or the GPU, busy."""
_HEADER = re.compile(rb"(\xef\xbb\xbf)?path,label,probability,given_label_used,error[,\r\n]")

Input = PathLike | InMemory


def predict(
    run: PathLike,
    inputs: Input | Sequence[Input],
    *,
    out: PathLike | None = None,
    checkpoint: str = "best",
    use_given_label: bool = False,
) -> list[dict[str, Any]]:
    """Return a row for each image, and write them to the CSV file `out` if there is one.

    An input is a path or URL, a PIL image, or an array or tensor of one image or a batch.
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
        inputs: Input | Sequence[Input],
        checkpoint: str,
        out: PathLike | None,
        use_given_label: bool = False,
    ) -> "Predictor":
        each: list[Any] = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        places = [locate(place) for place in each if not is_in_memory(place)]
        if out is not None and locate(out).resolve() in [place.resolve() for place in places]:
            raise FastnoisyError(f"{out} is an input too. Choose another --out.")
        if out is not None:
            _output(locate(out))
        trained = Trained.load(run, checkpoint)
        items: list[Item] = []
        for one in each:
            items += items_in_memory(one, len(items)) if is_in_memory(one) else list_inputs(locate(one))
        if trained.world.size > 1:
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
        """Yield a row for each item, in their order."""
        keep_freed_memory()
        arrivals = Arrivals(self.items)
        results = self._results(arrivals)
        ahead = next(results, None)
        for sample, item in enumerate(self.items):
            row = dict.fromkeys(self.columns) | {"path": item.path.encode(errors="backslashreplace").decode()}
            if ahead is not None and ahead[0] == sample:
                yield row | ahead[1]
                ahead = next(results, None)
            else:
                yield row | {"error": arrivals.errors[sample]}

    def _results(self, arrivals: Arrivals) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each readable sample with its columns."""
        trained = self.trained
        method = self.trained.method
        device = self.trained.world.device
        pixels = pixels_of(method, trained.world)
        shape = (_BATCH[device.type], method.settings.eval_crop, trained.position.image_size)
        decoder = choose_for_pass(arrivals, arrivals.plans(*shape), len(self.items), device)
        classify = classifier_pass(method.module, pixels.dtype)
        for batch in Loader(arrivals, pixels, choose_decoder(decoder, device)).batches(arrivals.plans(*shape)):
            samples = batch.ids.tolist()
            yield from zip(samples, self._describe(samples, classify(batch.images)), strict=True)
            arrivals.forget(samples)

    @cached_property
    def _class_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.trained.classes)}

    @torch.no_grad()
    def _describe(self, samples: list[int], logits: torch.Tensor) -> list[dict[str, Any]]:
        trained = self.trained
        method = self.trained.method
        numbers = self._class_numbers
        used = [self.items[sample].given for sample in samples]
        given = torch.tensor([-1 if name is None else numbers[name] for name in used], device=logits.device)
        logits = torch.where(given[:, None] >= 0, method.predict_with_label(logits, given.clamp(min=0)), logits)
        top = logits.softmax(1).topk(min(_TOP, len(numbers)))
        rows = []
        for name, labels, probabilities in zip(used, top.indices.tolist(), top.values.tolist(), strict=True):
            rows.append({"given_label_used": name})
            for rank, (label, probability) in enumerate(zip(labels, probabilities, strict=True), 1):
                suffix = f"_{rank}" if rank > 1 else ""
                rows[-1] |= {f"label{suffix}": trained.classes[label], f"probability{suffix}": round(probability, 6)}
        return rows


def _output(path: Place) -> Output:
    return single_file(path, "predict", lambda file: bool(_HEADER.match(peek(file))), may_hold_edits=True)
