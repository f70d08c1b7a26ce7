"""What `shard` writes beside the tars: index, reports and manifest. A new data set is an empty one, added to."""

import itertools
import shutil
import unicodedata
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.settings import ShardSettings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.duplicates import report_duplicates
from fastnoisy.shards.format import (
    FORMAT,
    FORMAT_VERSION,
    INDEX,
    INDEX_SCHEMA,
    JOINED_GROUP_COLUMN,
    LEFT_OUT,
    MANIFEST,
    QUARANTINE,
    SPLITS,
    TEST,
    TRAIN,
    fingerprint_column,
    index_entry,
    renumbering,
)
from fastnoisy.shards.index_rows import index_rows, with_rows
from fastnoisy.shards.leaks import announce_leaks, kept_out, separate
from fastnoisy.shards.packing import HeldOut
from fastnoisy.shards.receipts import Receipts
from fastnoisy.shards.source_columns import read_column, write_columns
from fastnoisy.shards.sources.listing import Listing
from fastnoisy.shards.sources.rows import LABELS
from fastnoisy.shards.sources.table_labels import refuse_ambiguous
from fastnoisy.shards.user_groups import group_cells, numbered
from fastnoisy.storage import spilling
from fastnoisy.storage.files import atomic, local_copy, read_json_lines, write_json, write_json_lines
from fastnoisy.storage.texts import NOT_FOUND, Texts
from fastnoisy.storage.urls import Place

NEXT_INDEX = "index.next.parquet"
_FIXED_SETTINGS = ("noise", "verified_fraction", "max_side", "seed")
"""The manifest has those of the first call."""
_UNKNOWN = LEFT_OUT - 1
_NUMBERS = [field.name for field in INDEX_SCHEMA if pa.types.is_integer(field.type)]


class Catalogue:
    def __init__(self, folder: Place, settings: ShardSettings, remembered: dict[str, Any]) -> None:
        """`remembered` has the shaping settings that the manifest is to keep."""
        self._remembered = remembered
        self.folder = folder
        self.settings = settings
        self.index = INDEX_SCHEMA.empty_table()
        self.manifest: dict[str, Any] = {
            "format": FORMAT,
            "classes": [],
            "splits": SPLITS,
            "quarantined": 0,
            "settings": {name: getattr(settings, name) for name in _FIXED_SETTINGS},
            "shards": [],
        }
        self.sizes: list[int] = []
        self.grouped = 0
        """How many samples have their groups. Those of an older format get them with the new ones."""
        self._current_classes: set[str] = set()
        self._matched: tuple[Texts, np.ndarray] | None = None
        if settings.append:
            dataset = Dataset(folder)
            self._current_classes = set(dataset.classes)
            self.manifest = dataset.manifest
            self.index = _current_index(dataset)
            self.sizes = dataset.sizes
            self.grouped = len(dataset) if dataset.has_fingerprints else 0
        self.max_side: int | None = settings.max_side or self.manifest["settings"]["max_side"]
        self.rows: int = self.manifest.get("rows", len(self.index) + self.manifest["quarantined"])

    def renumber(self, listing: Listing) -> Listing:
        """Keep the data set's class numbers, and give new classes the next ones."""
        if not (old := self.manifest["classes"]):
            return listing
        composed = {unicodedata.normalize("NFC", name): name for name in old}
        new = [composed.get(name, name) for name in listing.classes]
        numbers = {name: number for number, name in enumerate(dict.fromkeys([*old, *new]))}
        spellings = {name.casefold(): name for name in [*composed, *self._current_classes]}
        for name in list(numbers)[len(old) :]:
            if name not in self._current_classes and (other := spellings.get(name.casefold())):
                refuse_ambiguous(self.folder, {other: "the data set", name: "the new source"}, {other, name})
        table = renumbering([numbers[name] for name in new])
        labels = {name: table[getattr(listing, name)] for name in LABELS}
        return replace(listing, classes=list(numbers), **labels)

    def _match(self, listing: Listing) -> tuple[Texts, np.ndarray]:
        """Return the listing's keys as the data set spells them, and the id that it has under each, or NOT_FOUND."""
        if self._matched is None:  # a catalogue takes one source, whose keys do not change
            keys = Texts(listing.keys)
            if prefix := self.settings.key_prefix:
                keys = keys.map(lambda key: prefix + key)
            nowhere = np.broadcast_to(NOT_FOUND, len(keys))
            self._matched = keys, keys.index_in(Texts(self.index["key"])) if len(self.index) else nowhere
        return self._matched

    def _known(self, listing: Listing, column: str, missing: int) -> np.ndarray:
        values = spilling.as_array(self.index[column])
        values = np.insert(values, len(values), missing)  # where NOT_FOUND points
        return values[self._match(listing)[1]] if len(self.index) else np.broadcast_to(values, len(listing.keys))

    def digests_of(self, listing: Listing) -> np.ndarray:
        """Return the digest that the data set has under each of the listing's keys, or 0."""
        return self._known(listing, "digest", 0)

    def splits_of(self, listing: Listing) -> np.ndarray:
        """Return the split that the data set has for each of the listing's keys, or a number below LEFT_OUT."""
        return self._known(listing, "split", _UNKNOWN)

    def user_groups(self, listing: Listing, rows: np.ndarray) -> np.ndarray | None:
        """Return the --group-column, numbered, for the data set's samples and then for these rows of the listing."""
        if not (name := self.settings.group_column):
            return None
        old = read_column(self.folder, self.manifest, name, len(self.index)).chunks if len(self.index) else []
        new = spilling.take_cells(group_cells(listing, name), rows).chunks
        return numbered(pa.chunked_array([*old, *new], pa.large_string()))

    def in_other_splits(self, listing: Listing) -> tuple[np.ndarray, list[str]]:
        """Return the listing's rows whose keys the data set has in another split, and those splits."""
        known = self.splits_of(listing)
        differs = np.where(known == LEFT_OUT, listing.split == TEST, known != listing.split)  # none leaves test
        rows = np.flatnonzero(differs & (known != _UNKNOWN))
        return rows, ["no split" if split == LEFT_OUT else SPLITS[split] for split in known[rows].tolist()]

    def held_out(self, receipts: Receipts) -> HeldOut:
        """Return the data set's val and test images, with those of the new shards."""
        columns = ["digest", "fingerprint"]
        old = spilling.take(self.index.select(columns), np.flatnonzero(spilling.as_array(self.index["split"]) > TRAIN))
        both = pa.concat_tables([old, receipts.samples.select(columns)])
        return HeldOut(spilling.as_array(both["digest"]), both["fingerprint"])

    def name_columns_file(self, foreign: set[str]) -> None:
        """Choose where the new samples' other columns go, passing over the names that `foreign` files have."""
        taken = foreign | {entry["name"] for entry in self.manifest.get("columns", [])}
        names = (f"columns-{number:06d}.parquet" for number in itertools.count())
        self.columns_name = next(name for name in names if name not in taken)

    def next_number(self, prefix: str) -> int:
        names = (shard["name"].removesuffix(".tar").partition("-") for shard in self.manifest["shards"])
        return max((int(number) + 1 for split, _, number in names if split == prefix), default=0)

    def add(self, source: Place, listing: Listing, receipts: Receipts) -> None:
        """Take the shards in. Until the manifest is written, readers see the data set as it was."""
        before = len(self.index)
        rows = spilling.as_array(receipts.samples["row"])
        index = self._extended(listing, receipts.samples, rows) if len(rows) else self.index
        prefix = self.settings.key_prefix
        quarantined = sorted((prefix + key, reason) for key, reason in [*listing.rejected, *receipts.quarantined])
        total = self._write_quarantine(quarantined, index["key"][before:])
        if not len(index):
            raise FastnoisyError(f"{source} has no usable image. {self._summarise(quarantined)}")
        index, leaks = separate(
            index, self.grouped, self.user_groups(listing, rows), keep_leaks=self.settings.keep_leaks
        )
        leaks += kept_out(index, [(prefix + key, twin) for key, twin in receipts.leaked])
        duplicates = report_duplicates(self.folder, index, listing.classes, leaks, earlier=before > 0)
        self.manifest |= {
            "format_version": FORMAT_VERSION,
            "classes": listing.classes,
            "settings": {name: self.manifest["settings"].get(name) for name in _FIXED_SETTINGS} | self._remembered,
            "rows": self.rows + len(listing.keys),
            "sizes": sorted({*self.sizes, len(index)}),
            "quarantined": total,
            "duplicates": duplicates,
            "shards": self.manifest["shards"] + receipts.entries,
        }
        self._write_columns(listing, rows, before)
        self._write_index(index)

        say(f"Wrote {len(index) - before} samples in {len(receipts.entries)} shards to {self.folder}.")
        if repeats := len(listing.keys) - len(rows) - len(receipts.quarantined) - len(receipts.leaked):
            say(
                f"{repeats} samples were there already, and keep their labels. "
                "`fastnoisy relabel` applies a table of path, action and label."
            )
        if quarantined:
            say(self._summarise(quarantined))
        if duplicates["groups"]:
            say("{groups} images occur more than once, {conflicting} with conflicting labels.".format(**duplicates))
        announce_leaks(leaks)

    def _extended(self, listing: Listing, samples: pa.Table, rows: np.ndarray) -> pa.Table:
        """Return the index with the packed samples, which are these rows of the listing."""
        keys = self._match(listing)[0].take(rows).as_strings()
        new = index_rows(listing, samples, keys, first_id=len(self.index), first_shard=len(self.manifest["shards"]))
        if self.settings.group_column:
            new = new.append_column(JOINED_GROUP_COLUMN, new["group"])
        return with_rows(self.index, new)

    def _write_columns(self, listing: Listing, rows: np.ndarray, first_id: int) -> None:
        if len(rows) and listing.extras is not None and listing.extras.num_columns:
            entry = write_columns(self.folder / self.columns_name, spilling.take(listing.extras, rows), first_id)
            self.manifest["columns"] = [*self.manifest.get("columns", []), entry]

    def _write_index(self, index: pa.Table) -> None:
        """Never overwrite the index that the manifest names: an append goes by way of a second name."""
        detour = self.manifest.get("index", {}).get("name") == INDEX
        with atomic(self.folder / (name := NEXT_INDEX if detour else INDEX)) as temporary:
            spilling.write_parquet(
                index, temporary, use_dictionary=["split", *LABELS], write_statistics=_NUMBERS, write_page_checksum=True
            )
            self.manifest["index"] = index_entry(name, temporary)
        write_json(self.folder / MANIFEST, self.manifest)
        if detour:
            with local_copy(self.folder / NEXT_INDEX) as local, atomic(self.folder / INDEX) as temporary:
                shutil.copyfile(local, temporary)
            self.manifest["index"]["name"] = INDEX
            write_json(self.folder / MANIFEST, self.manifest)
        (self.folder / NEXT_INDEX).unlink(missing_ok=True)

    def _write_quarantine(self, quarantined: list[tuple[str, str]], added: pa.ChunkedArray) -> int:
        """Keep the earlier entries, except for files that have been mended. Return the count."""
        path = self.folder / QUARANTINE
        merged = {}
        if self.settings.append:
            merged = {line["path"]: line["reason"] for line in read_json_lines(path)}
            old = Texts.of(merged)
            for key in old.filter(old.index_in(Texts(added)) != NOT_FOUND):
                del merged[key]
        merged.update(quarantined)
        write_json_lines(path, ({"path": key, "reason": merged[key]} for key in sorted(merged)))
        return len(merged)

    def _summarise(self, quarantined: list[tuple[str, str]]) -> str:
        examples = {reason: key for key, reason in reversed(quarantined)}
        counts = Counter(reason for _, reason in quarantined).most_common()
        shown = counts[:5] + [pair for pair in counts[5:] if pair[0].startswith("the tar ")][:20]
        lines = [f"  {count} x {reason}, such as {examples[reason]!r}" for reason, count in shown]
        return "\n".join([f"Quarantined {len(quarantined)} files, all listed in {self.folder / QUARANTINE}:", *lines])


def _current_index(dataset: Dataset) -> pa.Table:
    """Return the index, with the columns that an older format lacks."""
    index = dataset.table()
    if "digest" not in index.column_names:
        index = index.append_column("digest", pa.array(dataset.digests))
    if "group" not in index.column_names:
        say(f"{dataset.folder} is of an older format. Its {len(dataset)} images are read once, to find their copies.")
        index = index.append_column("group", pa.array(dataset.copies))
        index = index.append_column("fingerprint", fingerprint_column(dataset.image_fingerprints()))
    return index
