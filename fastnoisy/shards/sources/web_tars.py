"""WebDataset tars and img2dataset output, with the label in a `.cls` member or in a field of a `.json` member."""

import posixpath
import re
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.distributed.workers import in_processes
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.sources.archives import Archive, Member, open_archive
from fastnoisy.shards.sources.listing import (
    SPLIT_NAMES,
    Columns,
    Listing,
    Row,
    build_listing,
    class_name,
    is_clutter,
    split_of,
)
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.own_folders import is_own_folder
from fastnoisy.shards.sources.table import label_fields, refuse_ambiguous
from fastnoisy.storage.files import entries, local_copy
from fastnoisy.storage.table_reading import cell_text, column_name, json_object
from fastnoisy.storage.urls import Place

TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
IMAGE_EXTENSIONS = {
    "jpg",
    "jpeg",
    "jfif",
    "png",
    "webp",
    "gif",
    "bmp",
    "tif",
    "tiff",
    "ppm",
    "pgm",
    "avif",
    "jp2",
    "img",
}
_MAX_LABEL_BYTES = 2**24

Scan = tuple[list[Row], list[Member], list[tuple[str, str]], set[str]]


def find_tars(source: Place) -> list[Place]:
    """Return the tars of a folder that has no other folders than splits' folders of tars."""
    listed = {name: size for name, size in sorted(entries(source).items()) if not is_clutter(name)}
    folders = [name for name, size in listed.items() if size is None and name != "_tmp"]  # img2dataset's scratch
    others = [name for name in folders if name.casefold() not in SPLIT_NAMES]
    if any(_may_hold_samples(source / name) for name in others):
        return []
    folders = [name for name in folders if name not in others]
    inner = [find_tars(source / name) for name in folders]
    if not all(inner):  # class folders, perhaps beside the tar that they were unpacked from
        return []
    return [source / name for name in listed if name.casefold().endswith(".tar")] + [t for tars in inner for t in tars]


def _may_hold_samples(folder: Place) -> bool:
    names = entries(folder)
    return not (all(map(is_clutter, names)) or is_own_folder(folder, names))


def read(source: Place, tars: list[Place], columns: Columns, workers: int) -> Listing:
    shared = posixpath.commonprefix([str(tar) for tar in tars]).rfind("/") + 1
    named = [(tar, str(tar)[shared:]) for tar in dict.fromkeys(tars)]
    rows: list[Row] = []
    rejected = []
    members = []
    fields = set()
    first_use = {}
    for number, (found, images, faults, seen) in enumerate(in_processes(partial(_scan, columns), named, workers)):
        for row in found:
            rows.append(row._replace(place=len(rows)))
            first_use.update({name: row.key for name in row[2:5] if name and name not in first_use})
        members.append(np.array([(number, image.offset, image.size) for image in images], np.int64).reshape(-1, 3))
        rejected += faults
        fields |= seen
    for field, is_named in zip(label_fields(columns), columns.labels, strict=True):
        if is_named and field not in fields:
            raise FastnoisyError(f"{source}: {unknown('field', field, sorted(fields))}")
    if rows and not first_use:
        raise FastnoisyError(
            f"The samples of {source} have no .cls member and no `label` field. "
            f"Name their field with --label-column; they have: {', '.join(sorted(fields)) or 'none'}."
        )
    refuse_ambiguous(source, first_use, {row.given for row in rows})
    origin = Files(tars[0].parent, [tar for tar, _ in named], np.concatenate(members))
    return build_listing(origin, rows, rejected=rejected)


def _scan(columns: Columns, named: tuple[Place, str]) -> Scan:
    """Return a tar's rows, their image members, what is quarantined, and the names of its fields."""
    (tar, name) = named
    wanted = label_fields(columns)
    rows, images = [], []
    fields: set[str] = set()
    words = [tar.parent.name.casefold(), *re.findall(r"[a-z]+", tar.name.casefold())]
    split = next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "train")
    with open_archive(tar) as archive:
        rejected = [(name, archive.damage)] if archive.damage else []
        for stem, parts in _samples(archive.members).items():
            pictures = [member for extension, member in parts if extension in IMAGE_EXTENSIONS]
            if len(pictures) != 1:
                rejected.append((f"{name}/{stem}", f"the sample has {len(pictures)} images"))
                continue
            key = f"{name}/{pictures[0].name}"
            try:
                values = _values(archive, dict(parts), key)
                given, verified, oracle = (cell_text(values.get(field), key) if field else "" for field in wanted)
                if not columns.given and "cls" in values:
                    given = cell_text(values["cls"], key)
                own_split = split_of(cell_text(values.get("split"), key) or split, key)
            except FastnoisyError as error:
                rejected.append((key, str(error).replace(key, "its metadata")))
                continue
            fields.update(values)
            rows.append(Row(key, own_split, class_name(given), class_name(verified), class_name(oracle)))
            images.append(pictures[0])
    return rows, images, rejected + _failed_downloads(tar, name), fields


def _samples(members: list[Member]) -> dict[str, list[tuple[str, Member]]]:
    """Group by all but the last extension, so that names with dots stay apart."""
    samples: dict[str, list[tuple[str, Member]]] = {}
    for member in members:
        stem, extension = posixpath.splitext(member.name)
        samples.setdefault(stem, []).append((extension[1:].casefold(), member))
    # WebDataset itself splits at the first dot, as in KEY.input.jpg and KEY.output.cls.
    for stem in [stem for stem, parts in samples.items() if len(parts) == 1]:
        folder, base = posixpath.split(stem)
        if (short := posixpath.join(folder, base.partition(".")[0])) != stem:
            samples.setdefault(short, []).extend(samples.pop(stem))
    return samples


def _values(archive: Archive, parts: dict[str, Member], key: str) -> dict[str, object]:
    texts = {
        extension: archive.read(parts[extension]).decode("utf-8-sig", "surrogateescape")
        for extension in ("json", "cls", "txt")
        if extension in parts and parts[extension].size <= _MAX_LABEL_BYTES
    }
    values = json_object(texts.pop("json"), key) if "json" in texts else {}
    return {column_name(field): value for field, value in values.items()} | texts


def _failed_downloads(tar: Place, name: str) -> list[tuple[str, str]]:
    """img2dataset lists them in a Parquet file beside the tar."""
    if not (path := tar.parent / f"{tar.name.removesuffix('.tar')}.parquet").is_file():
        return []
    try:
        with local_copy(path) as local:
            rows = pq.read_table(local, columns=["key", "status"]).to_pylist()
    except pa.ArrowException:  # it is not img2dataset's
        return []
    return [(f"{name}/{row['key']}", f"img2dataset: {row['status']}") for row in rows if row["status"] != "success"]
