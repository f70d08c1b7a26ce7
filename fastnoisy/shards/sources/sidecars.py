"""Labels in a small file beside each image: KEY.cls, or a field of KEY.json. WebDataset and img2dataset write them."""

import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TypeVar

import pyarrow as pa

from fastnoisy.distributed.workers import in_processes
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.images import UnusableImageError
from fastnoisy.shards.sources.listing import Columns, Draft, Row, class_name, split_of
from fastnoisy.shards.sources.markers import find_markers, without_markers
from fastnoisy.shards.sources.names import IMAGE_EXTENSIONS, extension_of, split_folders
from fastnoisy.shards.sources.origins import NOWHERE, Files
from fastnoisy.shards.sources.table_labels import label_fields, refuse_ambiguous
from fastnoisy.storage.parquet_reading import open_parquet
from fastnoisy.storage.table_reading import json_object
from fastnoisy.storage.text_table import cell_text, column_name, text_array
from fastnoisy.storage.urls import Place, concurrently

T = TypeVar("T")

KINDS = ("json", "cls", "txt")
MAX_LABEL_BYTES = 2**24
_MOST_FIELDS = 100
"""That are kept as columns. JSON may have new names in every sample."""
_TASK_SAMPLES = 2000
_field_name = lru_cache(4096)(column_name)


class NoLabelsError(FastnoisyError):
    """The files beside the images have no field of the usual name."""


def group_samples(files: Iterable[tuple[str, T]]) -> dict[str, list[tuple[str, T]]]:
    """Group named files by all but the last extension, so that names with dots stay apart. Return the extensions."""
    samples: dict[str, list[tuple[str, T]]] = {}
    for name, file in files:
        extension = extension_of(name)
        samples.setdefault(name[: -len(extension) - 1] if extension else name, []).append((extension, file))
    # WebDataset itself splits at the first dot, as in KEY.input.jpg and KEY.output.cls.
    for stem in [stem for stem, parts in samples.items() if len(parts) == 1]:
        folder, _, base = stem.rpartition("/")
        if "." in base:
            short = stem.rpartition(".")[0] if extension_of(stem) in IMAGE_EXTENSIONS else None  # KEY.jpg.json
            if short not in samples:
                short = posixpath.join(folder, base.partition(".")[0])
            samples.setdefault(short or stem, []).extend(samples.pop(stem))
    return samples


@dataclass
class Scan:
    """The samples of one tar, or of a run of files."""

    columns: Columns
    rows: list[Row] = field(default_factory=list)
    rejected: list[tuple[str, str]] = field(default_factory=list)
    fields: set[str] = field(default_factory=set)
    extras: pa.Table | None = None
    _cells: dict[str, dict[int, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._wanted = label_fields(self.columns)
        self._used = {*self._wanted, "split", "cls"}

    def add(self, key: str, split: str, contents: dict[str, bytes]) -> bool:
        """Take a sample's label files by extension. Return False if it is quarantined."""
        texts = {extension: content.decode("utf-8-sig", "surrogateescape") for extension, content in contents.items()}
        try:
            spelt = (json_object(texts.pop("json"), key) if "json" in texts else {}) | texts
            values = {_field_name(name): value for name, value in spelt.items()}
            given, verified, oracle = (cell_text(values.get(name), key) if name else "" for name in self._wanted)
            if not self.columns.given and "cls" in values:
                given = cell_text(values["cls"], key)
            split = split_of(cell_text(values.get("split"), key) or split, key)
        except FastnoisyError as error:
            self.rejected.append((key, str(error).replace(key, "its metadata")))
            return False
        self.fields.update(values)
        for name, value in values.items():
            if value is None or name in self._used or isinstance(value, list | dict):
                continue
            if name in self._cells or len(self._cells) < _MOST_FIELDS:
                self._cells.setdefault(name, {})[len(self.rows)] = cell_text(value, key)
        self.rows.append(Row(key, split, class_name(given), class_name(verified), class_name(oracle)))
        return True

    def close(self) -> "Scan":
        """Pack the other fields into columns, which take a tenth of the memory."""
        numbers = range(len(self.rows))
        columns = {name: text_array([cells.get(n) or None for n in numbers]) for name, cells in self._cells.items()}
        self.extras = pa.table(columns | {"": pa.nulls(len(numbers))})  # the nameless column keeps the count of rows
        self._cells = {}
        return self


def collect(source: Place, scans: list[Scan], columns: Columns, layout: str) -> Draft:
    rows = [row for scan in scans for row in scan.rows]
    fields = sorted({name for scan in scans for name in scan.fields})
    for name, is_named in zip(label_fields(columns), columns.labels, strict=True):
        if is_named and name not in fields:
            raise FastnoisyError(f"{source}: {unknown('field', name, fields)}")
    first_use: dict[str, str] = {}
    for row in rows:
        for label in (row.given, row.verified, row.oracle):
            if label is not None:
                first_use.setdefault(label, row.key)
    if rows and not first_use:
        remedy = "If they are class folders or a table's images, unpack them."
        if fields:
            remedy = f"Name their field with --label-column; they have: {', '.join(fields[:_MOST_FIELDS])}."
        raise NoLabelsError(f"The samples of {source} have no .cls file and no `label` field. {remedy}")
    markers = find_markers(first_use, columns.earlier_classes)
    refuse_ambiguous(source, {n: key for n, key in first_use.items() if n not in markers}, {row.given for row in rows})
    extras = pa.concat_tables([scan.extras for scan in scans], promote_options="default").drop_columns("")
    given = ".cls files" if "cls" in fields and not columns.given else f"the field {label_fields(columns)[0]}"
    return Draft(
        rows=without_markers(rows, columns.earlier_classes),
        layout=f"{layout}, with labels from {given}",
        rejected=[fault for scan in scans for fault in scan.rejected],
        extras=extras if extras.num_columns else None,
    )


Sample = tuple[str, dict[str, str]]
"""An image's path, and those of its label files by extension."""


def find_samples(images: list[str], others: list[str], columns: Columns) -> list[Sample]:
    """Return every image with its label files, if most images have one. A caption counts only when it is asked for."""
    kinds = KINDS if column_name(columns.given or "") == "txt" else ("json", "cls")
    if 2 * sum(extension_of(path) in kinds for path in others) < len(images):
        return []
    present = set(others)
    samples = []
    for image in images:
        stem = posixpath.splitext(image)[0]
        paths = ((kind, path) for kind in KINDS for path in (f"{image}.{kind}", f"{stem}.{kind}"))
        samples.append((image, {kind: path for kind, path in paths if path in present}))
    return samples if 2 * sum(not files.keys().isdisjoint(kinds) for _, files in samples) >= len(samples) else []


def scan_files(root: Place, samples: list[Sample], columns: Columns, workers: int = 1) -> list[Scan]:
    splits = split_folders({image.partition("/")[0] for image, _ in samples if "/" in image})
    tasks = [samples[start : start + _TASK_SAMPLES] for start in range(0, len(samples), _TASK_SAMPLES)]
    return list(in_processes(partial(_scan_files, Files(root), splits, columns), tasks, workers))


def _scan_files(files: Files, splits: dict[str, str], columns: Columns, samples: list[Sample]) -> Scan:
    def read(sample: Sample) -> dict[str, bytes] | str:
        try:
            return {kind: files.read(path, NOWHERE)[:MAX_LABEL_BYTES] for kind, path in sample[1].items()}
        except UnusableImageError as error:
            return f"its metadata cannot be read: {error}"

    scan = Scan(columns)
    read_all: Callable[..., Iterable[dict[str, bytes] | str]] = concurrently if files.is_remote else map
    for (image, _), contents in zip(samples, read_all(read, samples), strict=True):
        if isinstance(contents, str):
            scan.rejected.append((image, contents))
        else:
            scan.add(image, splits.get(image.partition("/")[0], "train"), contents)
    return scan.close()


def failed_downloads(report: Place, prefix: str) -> list[tuple[str, str]]:
    """img2dataset lists them in a Parquet file beside each tar or folder."""
    if not report.is_file():
        return []
    try:
        with open_parquet(report) as file:
            if not {"key", "status"} <= set(file.schema_arrow.names):  # it is not img2dataset's
                return []
            rows = file.read(["key", "status"], use_threads=False).to_pylist()
    except FastnoisyError:
        return []
    return [(f"{prefix}/{row['key']}", f"img2dataset: {row['status']}") for row in rows if row["status"] != "success"]
