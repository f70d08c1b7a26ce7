"""`fastnoisy shard`: planning a source's shards, and sharing them among ranks and cores."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastnoisy.console import progress_bar
from fastnoisy.distributed.workers import in_processes, usable_cores
from fastnoisy.errors import FastnoisyError
from fastnoisy.randomness import shuffled
from fastnoisy.settings import ShardSettings, validate
from fastnoisy.shards.catalogue import NEXT_INDEX, Catalogue
from fastnoisy.shards.format import (
    ABSENT,
    DUPLICATES,
    FORMAT,
    FORMAT_VERSION,
    INDEX,
    LEAKS,
    MANIFEST,
    QUARANTINE,
    SPLITS,
    UNFINISHED,
)
from fastnoisy.shards.inspection import inspect
from fastnoisy.shards.noise import Noise, hide_truth, parse_noise, reveal
from fastnoisy.shards.packing import Packer, Task, read_receipt, receipt_name
from fastnoisy.shards.sources import read_source
from fastnoisy.shards.sources.listing import Columns, Listing, check_classes
from fastnoisy.storage.files import entries, scratch_label, write_text
from fastnoisy.storage.locks import LOCK, exclusive_for_ranks
from fastnoisy.storage.ownership import Output, peek, peek_json
from fastnoisy.storage.urls import PathLike, Place, concurrently, locate

_CATALOGUE = (MANIFEST, INDEX, QUARANTINE, DUPLICATES, LEAKS)
_RECEIPT = re.compile(r"\.(.+\.tar)\.receipt")


class _Alone:
    """What sharding needs of a World, without the seconds that importing torch takes."""

    rank, size = 0, 1

    def on_main(self, function: Callable[[], Any]) -> Any:
        return function()

    def collect(self, function: Callable[[], Any]) -> list[Any]:
        return [function()]


def shard(source: PathLike, data: PathLike, **options: Any) -> dict[str, Any]:
    """Check every image of `source`, write the usable ones to the data set `data`, and return `inspect(data)`.

    The options are the fields of `fastnoisy.settings.ShardSettings`. Under torchrun, every rank makes this call.
    """
    settings = validate(ShardSettings, options)
    source = locate(source)
    folder = locate(data)
    if settings.noise is not None:
        parse_noise(settings.noise, None, settings.seed)
    team: Any = _Alone()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        from fastnoisy.distributed.world import join_world

        team = join_world()
    team.on_main(lambda: _check_folder(folder, settings))
    workers = settings.workers or usable_cores()
    columns = Columns(
        settings.label_column,
        settings.true_label_column,
        settings.oracle_column,
        settings.path_column,
        settings.image_root,
    )
    listing = read_source(source, columns, workers)
    if not settings.append:
        check_classes(source, listing.classes)
    listing = listing if settings.noise is None else hide_truth(listing)
    listing = reveal(listing, settings.verified_fraction, settings.seed) if settings.verified_fraction else listing

    with exclusive_for_ranks(folder, team.on_main) as check_hold:
        team.on_main(lambda: _check_folder(folder, settings))
        catalogue = Catalogue(folder, settings)
        listing = catalogue.renumber(listing)
        check_classes(source, listing.classes)
        noise = None if settings.noise is None else parse_noise(settings.noise, listing.classes, settings.seed)
        known = catalogue.digests_of(listing)
        foreign = set(team.on_main(lambda: list(entries(folder).keys() - _output(folder).owned())))
        catalogue.name_columns_file(foreign)
        train, others = _plan_shards(listing, known, settings, catalogue, foreign)
        plan = _digest_plan(listing, settings, noise, catalogue, train + others)
        if len(set(team.collect(lambda: plan))) > 1:
            raise FastnoisyError(f"The ranks see different contents in {source}. Put it on shared storage.")
        packer = Packer(listing, folder, catalogue.max_side, noise, catalogue.rows, known, frozenset())
        team.on_main(lambda: _refuse_moves(source, packer, catalogue))
        packer = replace(
            packer, finished=frozenset(team.on_main(lambda: _start(folder, plan, catalogue, train + others)))
        )

        # Val and test come first, so that their images never enter a training shard.
        _pack(packer, others, team, workers)
        receipts = concurrently(lambda task: read_receipt(folder, task), others)
        held_out = None if settings.keep_leaks else catalogue.held_out(receipts)
        _pack(replace(packer, held_out=held_out), train, team, workers)

        def finish() -> None:
            check_hold()
            catalogue.add(source, listing, concurrently(lambda task: read_receipt(folder, task), train) + receipts)
            _remove_scrap(folder, catalogue)

        team.on_main(finish)
    return team.on_main(lambda: inspect(folder))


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


def _check_folder(folder: Place, settings: ShardSettings) -> None:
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


def _refuse_moves(source: Place, packer: Packer, catalogue: Catalogue) -> None:
    """Runs have trained on a sample's split, or been scored on it, so an append cannot change it."""
    listing = packer.listing
    (rows, splits) = catalogue.in_other_splits(packer.listing)
    for row, split in zip(rows.tolist(), splits, strict=True):
        key = listing.keys[row].as_py()
        if packer.read_new((key, int(listing.place[row]), int(packer.known[row]))) is None:
            raise FastnoisyError(
                f"{source} puts {key} in {SPLITS[listing.split[row]]}, and {packer.folder} has it in {split} "
                f"({len(rows)} known paths differ so). An append moves no sample, and nothing was added. "
                "Leave those paths out of the source, or shard it into a new folder."
            )


def _digest_plan(
    listing: Listing, settings: ShardSettings, noise: Noise | None, catalogue: Catalogue, tasks: list[Task]
) -> str:
    """Return a digest of all that decides the shards' contents, other than the images."""
    job = (
        FORMAT_VERSION,
        replace(settings, workers=None),
        listing.classes,
        catalogue.manifest,
        [task.name for task in tasks],
    )
    digest = hashlib.sha256(repr(job).encode())
    matrix = np.empty(0) if noise is None or noise.matrix is None else noise.matrix
    for array in (listing.place, listing.split, listing.given, listing.verified, listing.oracle, matrix):
        digest.update(np.ascontiguousarray(array).data)
    digest.update(listing.keys.buffers()[2])
    return digest.hexdigest()


def _start(folder: Place, plan: str, catalogue: Catalogue, tasks: list[Task]) -> list[str]:
    """Mark the folder as unfinished, and return the names in it. Only the same job's finished shards are left."""
    output = _output(folder)
    marker = folder / UNFINISHED
    output.sweep()
    if peek(marker) != plan.encode():
        _remove_scrap(folder, catalogue, UNFINISHED)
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


def _remove_scrap(folder: Place, catalogue: Catalogue, *spared: str) -> None:
    """Remove what `shard` has written and the data set does not need."""
    output = _output(folder)
    manifest = catalogue.manifest
    kept = {*_CATALOGUE, *spared, *_listed_files(manifest)}
    output.remove(output.owned() - kept)


def _plan_shards(
    listing: Listing, known: np.ndarray, settings: ShardSettings, catalogue: Catalogue, foreign: set[str]
) -> tuple[list[Task], list[Task]]:
    """Deal the rows into shards, shuffled, so that a sequential reader also sees mixed classes. Return train's first.

    Verified training samples get shards of their own, because methods cycle through them many times in an epoch.
    A name that a `foreign` file has is passed over.
    """

    def deal(prefix: str, *groups: np.ndarray) -> list[Task]:
        parts = []
        for chosen in filter(np.any, groups):
            rows = shuffled(np.flatnonzero(chosen), settings.seed, "shards")
            parts += np.array_split(rows, math.ceil(len(rows) / settings.samples_per_shard))
        names = (f"{prefix}-{number:06d}.tar" for number in itertools.count(catalogue.next_number(prefix)))
        free = (name for name in names if name not in foreign)
        return [Task(next(free), rows) for rows in parts]

    train, val, test = ((listing.split == number) & (known == 0) for number in range(len(SPLITS)))
    is_verified = listing.verified != ABSENT
    others = deal("val", val) + deal("test", test) + deal("known", known != 0)
    return deal("train", train & ~is_verified, train & is_verified), others


def _pack(packer: Packer, tasks: list[Task], team: Any, workers: int) -> None:
    own = tasks[team.rank :: team.size]
    processes = workers if len(own) >= 2 * workers else 1  # a few shards would leave cores idle

    def work() -> None:
        if not (packer.folder / UNFINISHED).is_file():
            raise FastnoisyError(f"Rank {team.rank} cannot see {packer.folder}. Put DATA on shared storage.")
        with progress_bar() as bar:
            job = bar.add_task("Sharding", total=sum(len(task.rows) for task in own), note="")
            done = in_processes(replace(packer, threads=workers // processes), own, processes)
            for task, _ in zip(own, done, strict=True):
                bar.advance(job, len(task.rows))

    team.collect(work)
