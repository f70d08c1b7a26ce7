"""Which files in a data set's folder are `shard`'s, and tidying them before and after a job."""

import re
from typing import Any

from fastnoisy.errors import FastnoisyError
from fastnoisy.settings import ShardSettings
from fastnoisy.shards.catalogue import NEXT_INDEX, Catalogue
from fastnoisy.shards.format import DUPLICATES, FORMAT, INDEX, LEAKS, MANIFEST, QUARANTINE, UNFINISHED
from fastnoisy.shards.receipts import Task, receipt_name
from fastnoisy.storage.files import entries, scratch_label, write_text
from fastnoisy.storage.locks import LOCK
from fastnoisy.storage.ownership import Output, peek, peek_json
from fastnoisy.storage.urls import Place

_CATALOGUE = (MANIFEST, INDEX, QUARANTINE, DUPLICATES, LEAKS)
_RECEIPT = re.compile(r"\.(.+\.tar)\.receipt")


def _output(folder: Place) -> Output:
    return Output(folder, "shard", _recognise)


def _recognise(folder: Place) -> list[str]:
    """Name the files of a data set, or of an interrupted job, that has no record of them."""
    names = []
    if (manifest := peek_json(folder / MANIFEST)).get("format") == FORMAT:
        names += [*_CATALOGUE, *_listed_files(manifest)]
    if re.fullmatch(rb"[0-9a-f]{64}", peek(folder / UNFINISHED)):
        receipts = filter(None, map(_RECEIPT.fullmatch, entries(folder)))
        names += [UNFINISHED, *(name for receipt in receipts for name in receipt.group(0, 1))]
    return names


def _listed_files(manifest: dict[str, Any]) -> list[str]:
    index = [manifest["index"]] if "index" in manifest else []
    return [entry["name"] for entry in (*index, *manifest["shards"], *manifest.get("columns", []))]


def check_folder(folder: Place, settings: ShardSettings) -> None:
    if folder.is_file():
        raise FastnoisyError(f"{folder} is a file. Name a new or empty folder for the data set.")
    present = entries(folder)
    if settings.append and MANIFEST not in present:
        raise FastnoisyError(f"There is no data set at {folder} to append to. Leave out --append.")
    if settings.append:
        return
    if MANIFEST in present:
        raise FastnoisyError(f"{folder} already holds a data set. Choose another folder, or add to it with --append.")
    harmless = {LOCK, "lost+found", _output(folder).record.name}
    others = [name for name in present.keys() - harmless if scratch_label(name) is None]
    if UNFINISHED not in present and others:
        raise FastnoisyError(f"{folder} is not empty (it has {min(others)}). Name a new or empty folder.")


def foreign_names(folder: Place) -> list[str]:
    return list(entries(folder).keys() - _output(folder).owned())


def start(folder: Place, plan: str, catalogue: Catalogue, tasks: list[Task]) -> list[str]:
    """Mark the folder as unfinished, and return the names in it. Only the same job's finished shards are left."""
    output = _output(folder)
    marker = folder / UNFINISHED
    output.sweep()
    if peek(marker) != plan.encode():
        remove_scrap(folder, catalogue, UNFINISHED)
    output.claim(
        [
            *_CATALOGUE,
            NEXT_INDEX,
            UNFINISHED,
            catalogue.columns_name,
            *(task.name for task in tasks),
            *map(receipt_name, tasks),
        ]
    )
    write_text(marker, plan)
    return list(entries(folder))


def remove_scrap(folder: Place, catalogue: Catalogue, *spared: str) -> None:
    """Remove what `shard` has written and the data set does not need."""
    output = _output(folder)
    manifest = catalogue.manifest
    kept = {*_CATALOGUE, *spared, *_listed_files(manifest)}
    output.remove(output.owned() - kept)
