"""Labels in a small file beside each image: KEY.cls, or a field of KEY.json. WebDataset and img2dataset write them."""

import posixpath
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from fastnoisy.distributed.workers import in_processes
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.images import UnusableImageError
from fastnoisy.shards.sources.file_tree import top_folders
from fastnoisy.shards.sources.listing import Columns, Draft, class_name, split_of
from fastnoisy.shards.sources.markers import find_markers, without_markers
from fastnoisy.shards.sources.names import IMAGE_EXTENSIONS, extension_of, split_folders
from fastnoisy.shards.sources.origins import NOWHERE, Files
from fastnoisy.shards.sources.rows import LABELS, Row, Rows, first_rows
from fastnoisy.shards.sources.table_labels import label_fields, refuse_ambiguous
from fastnoisy.storage.parquet_reading import open_parquet
from fastnoisy.storage.spilling import Spill
from fastnoisy.storage.table_reading import json_object
from fastnoisy.storage.text_table import cell_text, column_name, text_array
from fastnoisy.storage.texts import Texts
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


class Scanned(NamedTuple):
    """The samples of one tar, or of a run of files."""

    rows: Rows
    rejected: list[tuple[str, str]]
    fields: set[str]
    extras: pa.Table


@dataclass
class Scan:
    """Takes samples one by one."""

    columns: Columns
    rows: list[Row] = field(default_factory=list)
    rejected: list[tuple[str, str]] = field(default_factory=list)
    fields: set[str] = field(default_factory=set)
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

    def close(self) -> Scanned:
        """Pack the samples into columns, which take a tenth of the memory."""
        numbers = range(len(self.rows))
        columns = {name: text_array([cells.get(n) or None for n in numbers]) for name, cells in self._cells.items()}
        extras = pa.table(columns | {"": pa.nulls(len(numbers))})  # the nameless column keeps the count of rows
        return Scanned(Rows.of(self.rows), self.rejected, self.fields, extras)


def collect(source: Place, scans: Iterable[Scanned], columns: Columns, layout: str) -> Draft:
    spill = Spill()
    rejected = []
    seen: set[str] = set()

    def enter(scan: Scanned) -> Rows:
        spill.add(scan.extras)
        rejected.extend(scan.rejected)
        seen.update(scan.fields)
        return scan.rows

    rows = Rows.joined(map(enter, scans))
    fields = sorted(seen)
    for name, is_named in zip(label_fields(columns), columns.labels, strict=True):
        if is_named and name not in fields:
            raise FastnoisyError(f"{source}: {unknown('field', name, fields)}")
    firsts = np.min([first_rows(getattr(rows, name), len(rows.names)) for name in LABELS], axis=0)
    first_use = dict(zip(rows.names, rows.keys.take(firsts), strict=True))
    if rows and not first_use:
        remedy = "If they are class folders or a table's images, unpack them."
        if fields:
            remedy = f"Name their field with --label-column; they have: {', '.join(fields[:_MOST_FIELDS])}."
        raise NoLabelsError(f"The samples of {source} have no .cls file and no `label` field. {remedy}")
    markers = find_markers(first_use, columns.earlier_classes)
    refuse_ambiguous(source, {n: key for n, key in first_use.items() if n not in markers}, rows.names_in("given"))
    extras = spill.finish().drop_columns("")
    given = ".cls files" if "cls" in fields and not columns.given else f"the field {label_fields(columns)[0]}"
    return Draft(
        rows=without_markers(rows, columns.earlier_classes),
        layout=f"{layout}, with labels from {given}",
        rejected=rejected,
        extras=extras if extras.num_columns else None,
    )


Sample = tuple[str, dict[str, str]]
"""An image's path, and those of its label files by extension."""


class Samples(NamedTuple):
    """Images with their label files."""

    images: Texts
    files: np.ndarray
    """For each image, a bit for each of `_label_files` that exists."""

    def take(self, rows: np.ndarray) -> "Samples":
        return Samples(self.images.take(rows), self.files[rows])

    def between(self, start: int, end: int) -> list[Sample]:
        samples = []
        for image, bits in zip(self.images.between(start, end), self.files[start:end].tolist(), strict=True):
            samples.append((image, {kind: path for n, (kind, path) in enumerate(_label_files(image)) if bits >> n & 1}))
        return samples


def _label_files(image: str) -> list[tuple[str, str]]:
    """Return the kinds and the paths that an image's label files may have. Of two of a kind, the later counts."""
    stem = posixpath.splitext(image)[0]
    return [(kind, f"{start}.{kind}") for kind in KINDS for start in (image, stem)]


def _before_dots(path: str) -> str:
    """Return what an image's path shares with those of its label files."""
    folder, _, name = path.rpartition("/")
    return folder + name.partition(".")[0]


def find_samples(images: Texts, others: Texts, columns: Columns) -> Samples | None:
    """Return every image with its label files, if most images have one. A caption counts only when it is asked for."""
    kinds = KINDS if column_name(columns.given or "") == "txt" else ("json", "cls")
    if not images or 2 * others.test_endings(lambda ending: extension_of(ending) in kinds).sum() < len(images):
        return None
    files = np.zeros(len(images), np.uint8)
    for (rows, own), (_, beside) in images.paired_with(others, _before_dots):
        present = set(beside)
        files[rows] = [
            sum(1 << n for n, (_, path) in enumerate(_label_files(image)) if path in present) for image in own
        ]
    counted = sum(1 << n for n, (kind, _) in enumerate(_label_files("")) if kind in kinds)
    return Samples(images, files) if 2 * np.count_nonzero(files & counted) >= len(images) else None


def scan_files(root: Place, samples: Samples, columns: Columns, workers: int = 1) -> Iterator[Scanned]:
    splits = split_folders(top_folders(samples.images))
    starts = range(0, len(samples.images), _TASK_SAMPLES)
    return in_processes(partial(_scan_files, Files(root), splits, columns, samples), starts, workers)


def _scan_files(files: Files, splits: dict[str, str], columns: Columns, every: Samples, start: int) -> Scanned:
    samples = every.between(start, start + _TASK_SAMPLES)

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
    failed = [row for row in rows if row["status"] != "success"]
    return [(f"{prefix}/{row['key']}", sys.intern(f"img2dataset: {row['status']}")) for row in failed]
