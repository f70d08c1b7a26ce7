"""`fastnoisy predict`: classes and probabilities for files, folders, tables and shards."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from fastnoisy.distributed.world import join_world
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.serving.classifying import Classifying
from fastnoisy.serving.in_memory import InMemory, is_in_memory, items_in_memory
from fastnoisy.serving.inputs import Item, list_inputs
from fastnoisy.serving.progress import progress_towards
from fastnoisy.serving.results import BatchResult, output_rows, output_schema
from fastnoisy.serving.sharing import all_results
from fastnoisy.storage.csv_writing import write_rows
from fastnoisy.storage.ownership import Output, peek, single_file
from fastnoisy.storage.urls import PathLike, Place, locate
from fastnoisy.training.trained import Trained

_HEADER = re.compile(rb"(\xef\xbb\xbf)?path,label,probability,given_label_used,error[,\r\n]")
_ROWS_IN_GROUP = 131_072
"""Of a Parquet file. Small groups are slow to read."""

Input = PathLike | InMemory


def predict(
    run: PathLike,
    inputs: Input | Sequence[Input],
    *,
    out: PathLike | None = None,
    checkpoint: str = "best",
    use_given_label: bool = False,
) -> list[dict[str, Any]]:
    """Return a row for each image, and write them to `out` if there is one: Parquet if it is named so, or else CSV.

    An input is a path or URL, a PIL image, or an array or tensor of one image or a batch.
    A prediction comes from the image alone. With `use_given_label`, a table's or data set's label goes into it too.
    With `out`, the same call resumes after a kill. Under torchrun, every rank makes this call, and gets all rows.
    """
    predictor = Predictor.load(run, inputs, checkpoint, out, use_given_label)
    results = all_results(predictor.job) if out is None else predictor.write(out)
    return list(predictor.rows(results))


@dataclass(frozen=True)
class Predictor:
    job: Classifying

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
        world = join_world()
        if out is not None:
            world.on_main(lambda: _check_output(locate(out), places))
        trained = Trained.load(run, checkpoint)
        items: list[Item] = []
        for one in each:
            items += items_in_memory(one, len(items)) if is_in_memory(one) else list_inputs(locate(one))
        if use_given_label:
            _check_given_labels(trained, items)
        else:
            items = [item._replace(given=None) for item in items]
        job = Classifying(trained, items)
        _check_that_ranks_agree(job)
        return cls(job)

    def print(self) -> None:
        """Write CSV to stdout. One process prints each batch as soon as it has it."""
        job = self.job
        world = job.trained.world
        results = job.results(range(job.batch_count)) if world.size == 1 else all_results(job)
        if world.is_main:
            self._write_csv(sys.stdout, results)

    def write(self, out: PathLike) -> list[BatchResult]:
        """Finish what an earlier attempt has left to do, and write the file."""
        path = locate(out)
        world = self.job.trained.world

        def write_file() -> None:
            progress.check_hold()
            with _output(path).replacing([path.name]) as stage:
                if _is_parquet(path):
                    self._write_parquet(stage / path.name, results)
                else:
                    with (stage / path.name).open("w", encoding="utf-8", newline="") as file:
                        self._write_csv(file, results)

        with progress_towards(path, self.job.key, world) as progress:
            results = all_results(self.job, progress)
            world.on_main(write_file)
            progress.discard()
        return results

    def rows(self, results: Iterable[BatchResult]) -> Iterator[dict[str, Any]]:
        for table in self._tables(results):
            yield from table.to_pylist()

    def _tables(self, results: Iterable[BatchResult]) -> Iterator[pa.Table]:
        classes = pa.array(self.job.trained.classes, pa.string())
        for result in results:
            yield output_rows(result, self.job.items_of(result.number), classes)

    def _write_csv(self, file: TextIO, results: Iterable[BatchResult]) -> None:
        write_rows(file, output_schema(self.job.top).names, (list(row.values()) for row in self.rows(results)))

    def _write_parquet(self, path: Path, results: Iterable[BatchResult]) -> None:
        tables = self._tables(results)
        with pq.ParquetWriter(path, output_schema(self.job.top)) as writer:
            while group := list(islice(tables, _ROWS_IN_GROUP // self.job.batch_size)):
                writer.write_table(pa.concat_tables(group))


def _check_output(out: Place, inputs: list[Place]) -> None:
    if out.resolve() in [place.resolve() for place in inputs]:
        raise FastnoisyError(f"{out} is an input too. Choose another --out.")
    _output(out)


def _check_given_labels(trained: Trained, items: list[Item]) -> None:
    if not trained.method.reads_given_label:
        method = trained.method.settings.method
        raise FastnoisyError(f"A run of {method} predicts from the image alone. Leave out --use-given-label.")
    if all(item.given is None for item in items):
        raise FastnoisyError("--use-given-label needs given labels: a data set, or a table with a `label` column.")
    known = {None, *trained.classes}
    if odd := next((item for item in items if item.given not in known), None):
        raise FastnoisyError(f"The given label of {odd.path}: {unknown('class', odd.given or '', trained.classes)}")


def _check_that_ranks_agree(job: Classifying) -> None:
    world = job.trained.world
    if not world.agrees_on(lambda: job.key):
        raise FastnoisyError(
            "The ranks have loaded different weights, or have different kinds of device. "
            "Give every node the same run, and let its training finish first."
        )
    if not world.agrees_on(lambda: _listing_digest(job.items)):
        raise FastnoisyError("The ranks see different inputs. Put them on shared storage, or at a URL.")


def _listing_digest(items: list[Item]) -> str:
    digest = xxhash.xxh3_64()
    for item in items:
        digest.update(ascii((item.path, item.given)).encode())
    return digest.hexdigest()


def _is_parquet(path: Place) -> bool:
    return path.name.casefold().endswith(".parquet")


def _output(path: Place) -> Output:
    """Return the output, having checked that it may be written."""
    if not _is_parquet(path):
        return single_file(path, "predict", lambda file: bool(_HEADER.match(peek(file))), may_hold_edits=True)
    output = Output(path.parent, "predict", name=path.name)
    output.check([path.name])
    return output
