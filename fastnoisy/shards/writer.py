"""`fastnoisy shard`: planning a source's shards, and sharing them among ranks and cores."""

import hashlib
import itertools
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastnoisy.console import progress_bar
from fastnoisy.distributed.workers import in_processes, usable_cores
from fastnoisy.errors import FastnoisyError
from fastnoisy.randomness import shuffled
from fastnoisy.settings import ShardSettings, validate
from fastnoisy.shards import versions
from fastnoisy.shards.catalogue import Catalogue
from fastnoisy.shards.class_names import ClassNames, merge_texts
from fastnoisy.shards.drawn_splits import draw_splits, fractions_of, keep_drawn_splits
from fastnoisy.shards.folder import check_folder, foreign_names, remove_scrap, start
from fastnoisy.shards.format import (
    FORMAT_VERSION,
    SPLITS,
    UNFINISHED,
    read_manifest,
)
from fastnoisy.shards.inspection import inspect, say_what_was_read
from fastnoisy.shards.noise import Noise, hide_truth, parse_noise, reveal
from fastnoisy.shards.packing import Packer, Survey
from fastnoisy.shards.receipts import Task, read_receipts
from fastnoisy.shards.shaping import shape_labels, with_remembered
from fastnoisy.shards.sources import read_source
from fastnoisy.shards.sources.listing import Columns, Listing, check_classes
from fastnoisy.shards.sources.questions import question_classes
from fastnoisy.shards.user_groups import check_groups
from fastnoisy.storage.locks import exclusive_for_ranks
from fastnoisy.storage.text_table import check_row_count
from fastnoisy.storage.texts import Texts
from fastnoisy.storage.urls import PathLike, Place, locate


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
    settings = validate(ShardSettings, options | {"merge": merge_texts(options.get("merge", ()))})
    source = locate(source)
    folder = locate(data)
    if settings.noise is not None:
        parse_noise(settings.noise, None, settings.seed)
    team: Any = _Alone()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        from fastnoisy.distributed.world import join_world

        team = join_world()
    team.on_main(lambda: check_folder(folder, settings))
    listing, settings, remembered = _read(source, folder, settings)

    with exclusive_for_ranks(folder, team.on_main) as check_hold:
        team.on_main(lambda: check_folder(folder, settings))
        catalogue = Catalogue(folder, settings, remembered)
        check_row_count(f"With {source}, {folder}" if settings.append else source, catalogue.rows + len(listing.keys))
        listing = keep_drawn_splits(catalogue.renumber(listing), catalogue)
        check_classes(source, listing.classes)
        listing, tasks = _Job(source, listing, catalogue, team).pack()

        def finish() -> None:
            check_hold()
            catalogue.add(source, listing, read_receipts(folder, tasks))
            remove_scrap(folder, catalogue)

        team.on_main(finish)
    report = team.on_main(lambda: inspect(folder))
    say_what_was_read(listing, report)
    return report


def _read(source: Place, folder: Place, settings: ShardSettings) -> tuple[Listing, ShardSettings, dict[str, Any]]:
    """Read and shape the source, before anything is written. Return also the settings in force, and those to keep."""
    earlier: dict[str, Any] = {}
    names = ClassNames([], [])
    if settings.append:
        manifest = read_manifest(folder)
        earlier = manifest["settings"]
        names = ClassNames(manifest["classes"], versions.lineage(folder, None))
    settings = with_remembered(settings, earlier)
    columns = Columns(
        settings.label_column,
        settings.true_label_column,
        settings.oracle_column,
        settings.path_column,
        settings.image_root,
        earlier_classes=tuple(names),
    )
    listing = read_source(source, columns, settings.workers or usable_cores())
    listing, remembered = shape_labels(listing, settings, earlier, names)
    if not settings.append:
        check_classes(source, listing.classes)
    question_classes(source, listing, list(names))
    if settings.group_column:
        check_groups(listing, settings.group_column, keep_leaks=settings.keep_leaks)
    if settings.verified_fraction and settings.noise is None and not (listing.oracle >= 0).any():
        raise FastnoisyError("--verified-fraction reveals hidden true labels. Add --noise or --oracle-column.")
    return listing, settings, remembered


class _Job:
    """The packing of one source. Every rank has one, and they agree."""

    def __init__(self, source: Place, listing: Listing, catalogue: Catalogue, team: Any) -> None:
        self._catalogue = catalogue
        self._team = team
        self._settings = settings = catalogue.settings
        self._folder = folder = catalogue.folder
        noise = None if settings.noise is None else parse_noise(settings.noise, listing.classes, settings.seed)
        self._foreign = set(team.on_main(lambda: foreign_names(folder)))
        catalogue.name_columns_file(self._foreign)
        self._plan = _digest_plan(listing, settings, noise, catalogue)
        if len(set(team.collect(lambda: self._plan))) > 1:
            raise FastnoisyError(f"The ranks see different contents in {source}. Put it on shared storage.")
        known = catalogue.digests_of(listing)
        self._packer = Packer(listing, folder, catalogue.max_side, noise, catalogue.rows, known, frozenset())
        team.on_main(lambda: _refuse_moves(source, self._packer, catalogue))

    def pack(self) -> tuple[Listing, list[Task]]:
        """Write the shards. Return the listing with its final splits and labels, and the tasks that were done."""
        settings = self._settings
        listing = self._packer.listing
        is_new = self._packer.known == 0
        survey = None
        if fractions_of(settings) and is_new.any():
            listing, survey = self._draw_splits(is_new)
        listing = listing if settings.noise is None else hide_truth(listing)
        listing = reveal(listing, settings.verified_fraction, settings.seed) if settings.verified_fraction else listing

        # Verified training samples get shards of their own, because methods cycle through them many times in an epoch.
        in_train, in_val, in_test = ((listing.split == number) & is_new for number in range(len(SPLITS)))
        is_verified = listing.verified >= 0
        train = self._deal("train", in_train & ~is_verified, in_train & is_verified)
        others = self._deal("val", in_val) + self._deal("test", in_test) + self._deal("known", ~is_new)
        packer = replace(self._start(train + others), listing=listing, survey=survey)
        # Val and test come first, so that their images never enter a training shard.
        self._run(packer, others, "Sharding")
        held_out = None if settings.keep_leaks else self._catalogue.held_out(read_receipts(self._folder, others))
        self._run(replace(packer, held_out=held_out), train, "Sharding")
        return listing, train + others

    def _draw_splits(self, is_new: np.ndarray) -> tuple[Listing, Survey]:
        tasks = self._deal("survey", is_new)
        self._run(replace(self._start(tasks), stores=False), tasks, "Finding copies")
        samples = read_receipts(self._folder, tasks).samples
        return draw_splits(self._packer.listing, self._catalogue, samples), Survey(samples)

    def _deal(self, prefix: str, *chosen: np.ndarray) -> list[Task]:
        """Deal each choice of rows into shards, shuffled, so that a sequential reader also sees mixed classes."""
        parts = []
        for is_chosen in filter(np.any, chosen):
            rows = shuffled(np.flatnonzero(is_chosen), self._settings.seed, "shards")
            parts += np.array_split(rows, math.ceil(len(rows) / self._settings.samples_per_shard))
        names = (f"{prefix}-{number:06d}.tar" for number in itertools.count(self._catalogue.next_number(prefix)))
        free = (name for name in names if name not in self._foreign)
        return [Task(next(free), rows) for rows in parts]

    def _start(self, tasks: list[Task]) -> Packer:
        present = self._team.on_main(lambda: start(self._folder, self._plan, self._catalogue, tasks))
        return replace(self._packer, finished=frozenset(present))

    def _run(self, packer: Packer, tasks: list[Task], description: str) -> None:
        team = self._team
        own = tasks[team.rank :: team.size]
        workers = self._settings.workers or usable_cores()
        processes = workers if len(own) >= 2 * workers else 1  # a few shards would leave cores idle

        def work() -> None:
            if not (self._folder / UNFINISHED).is_file():
                raise FastnoisyError(f"Rank {team.rank} cannot see {self._folder}. Put DATA on shared storage.")
            with progress_bar() as bar:
                job = bar.add_task(description, total=sum(len(task.rows) for task in own), note="")
                done = in_processes(replace(packer, threads=workers // processes), own, processes)
                for task, _ in zip(own, done, strict=True):
                    bar.advance(job, len(task.rows))

        team.collect(work)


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


def _digest_plan(listing: Listing, settings: ShardSettings, noise: Noise | None, catalogue: Catalogue) -> str:
    """Return a digest of all that decides the shards' contents, other than the images and a task's rows."""
    job = (FORMAT_VERSION, replace(settings, workers=None), listing.classes, catalogue.manifest)
    digest = hashlib.sha256(repr(job).encode())
    matrix = np.empty(0) if noise is None or noise.matrix is None else noise.matrix
    for array in (listing.place, listing.split, listing.given, listing.verified, listing.oracle, matrix):
        digest.update(np.ascontiguousarray(array).data)
    for block in Texts(listing.keys).blocks():
        digest.update(b"\0".join(block.to_numpy(zero_copy_only=False)))
    return digest.hexdigest()
