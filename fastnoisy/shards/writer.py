"""`fastnoisy shard`: from a source to a data set."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.files import PathLike, atomic, exclusive, write_json
from fastnoisy.hashing import shuffled
from fastnoisy.settings import ShardSettings, usable_cores, validate
from fastnoisy.shards.format import ABSENT, FORMAT, FORMAT_VERSION, INDEX, INDEX_SCHEMA, MANIFEST, QUARANTINE, SPLITS
from fastnoisy.shards.inspection import inspect
from fastnoisy.shards.noise import add_noise, parse_noise
from fastnoisy.shards.packing import PLACE_COLUMNS, PackedShard, file_entry, pack_shards
from fastnoisy.shards.sources import read_source
from fastnoisy.shards.sources.listing import Listing

_UNFINISHED = ".unfinished"
_OUR_FILE = re.compile(rf"({'|'.join(SPLITS)})-\d+\.tar|{re.escape(INDEX)}|{re.escape(QUARANTINE)}|\..+\.tmp")


def shard(source: PathLike, data: PathLike, **options: Any) -> dict[str, Any]:
    """Check every image of `source`, write the usable ones to the new data set `data`, and return `inspect(data)`.

    The options are the fields of `fastnoisy.settings.ShardSettings`.
    """
    settings, folder = validate(ShardSettings, options), Path(data)
    noise = None if settings.noise is None else parse_noise(settings.noise)
    if settings.verified_fraction and noise is None:
        raise FastnoisyError("--verified-fraction reveals labels that --noise hides. Add --noise, or leave it out.")
    _refuse_occupied(folder)
    listing = read_source(Path(source), settings.label_column, settings.true_label_column)
    if noise is not None:
        listing = add_noise(listing, noise, settings.verified_fraction, settings.seed)

    with exclusive(folder):
        _refuse_occupied(folder)
        (folder / _UNFINISHED).touch()
        for leftover in folder.iterdir():
            if _OUR_FILE.fullmatch(leftover.name):
                leftover.unlink()
        tasks = _plan_shards(listing, folder, settings)
        packed = pack_shards(listing, tasks, settings.max_side, settings.workers or usable_cores())
        quarantined = sorted([*listing.rejected, *(pair for tar in packed for pair in tar.quarantined)])
        _write_quarantine(folder / QUARANTINE, quarantined)
        packed = [tar for tar in packed if tar.entry is not None]
        if not packed:
            raise FastnoisyError(f"{source} has no usable image. {_summarise(quarantined, folder)}")
        _write_index(folder / INDEX, listing, packed)
        manifest = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "classes": listing.classes,
            "splits": SPLITS,
            "quarantined": len(quarantined),
            "settings": {name: getattr(settings, name) for name in ("noise", "verified_fraction", "max_side", "seed")},
            "index": file_entry(folder / INDEX),
            "shards": [tar.entry for tar in packed],
        }
        write_json(folder / MANIFEST, manifest)  # last, because it marks the data set as complete
        (folder / _UNFINISHED).unlink()

    say(f"Wrote {sum(len(tar.places) for tar in packed)} samples in {len(packed)} shards to {folder}.")
    if quarantined:
        say(_summarise(quarantined, folder))
    return inspect(folder)


def _refuse_occupied(folder: Path) -> None:
    if (folder / MANIFEST).exists():
        raise FastnoisyError(f"{folder} already holds a data set. Choose another folder, or delete this one.")
    if folder.is_file():
        raise FastnoisyError(f"{folder} is a file. Name a new or empty folder for the data set.")
    if folder.is_dir() and not (folder / _UNFINISHED).exists():
        others = [path.name for path in folder.iterdir() if path.name not in (".lock", "lost+found")]
        if others:
            raise FastnoisyError(f"{folder} is not empty (it has {others[0]}). Name a new or empty folder.")


def _plan_shards(listing: Listing, folder: Path, settings: ShardSettings) -> dict[Path, np.ndarray]:
    """Deal each split's rows into shards, shuffled, so that a sequential reader also sees mixed classes."""
    tasks, size = {}, settings.samples_per_shard
    for number, split in enumerate(SPLITS):
        rows = shuffled(np.flatnonzero(listing.split == number), settings.seed, "shards")
        for start in range(0, len(rows), size):
            tasks[folder / f"{split}-{start // size:06d}.tar"] = rows[start : start + size]
    return tasks


def _write_index(path: Path, listing: Listing, packed: list[PackedShard]) -> None:
    columns: dict[str, Any] = dict(zip(PLACE_COLUMNS, np.concatenate([tar.places for tar in packed]).T, strict=True))
    rows = columns.pop("row")
    columns["key"] = pa.array(listing.keys, pa.large_string()).take(rows)
    columns["id"] = np.arange(len(rows))
    columns["shard"] = np.repeat(np.arange(len(packed)), [len(tar.places) for tar in packed])
    columns["split"] = listing.split[rows]
    for name in ("given", "verified", "oracle"):
        labels = getattr(listing, name)[rows]
        columns[name] = pa.array(labels, mask=labels == ABSENT)
    with atomic(path) as temporary:
        pq.write_table(pa.table(columns, INDEX_SCHEMA), temporary)


def _write_quarantine(path: Path, quarantined: list[tuple[str, str]]) -> None:
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"path": key, "reason": reason}) + "\n" for key, reason in quarantined)


def _summarise(quarantined: list[tuple[str, str]], folder: Path) -> str:
    examples = {reason: key for key, reason in reversed(quarantined)}
    counts = Counter(reason for _, reason in quarantined).most_common(5)
    lines = [f"  {count} x {reason}, such as {examples[reason]!r}" for reason, count in counts]
    return "\n".join([f"Quarantined {len(quarantined)} files, all listed in {folder / QUARANTINE}:", *lines])
