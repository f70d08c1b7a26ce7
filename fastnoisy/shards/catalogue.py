"""What `shard` writes beside the tars: index, reports and manifest. A new data set is an empty one, added to."""

import itertools
import shutil
import unicodedata
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.settings import ShardSettings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.duplicates import report_duplicates
from fastnoisy.shards.format import (
    ABSENT,
    FORMAT,
    FORMAT_VERSION,
    INDEX,
    INDEX_SCHEMA,
    JOINED_GROUP_COLUMN,
    JUNK,
    JUNK_COLUMN,
    LEFT_OUT,
    MANIFEST,
    QUARANTINE,
    SPLITS,
    TEST,
    TRAIN,
    fingerprint_column,
    fingerprint_rows,
    renumbering,
)
from fastnoisy.shards.grouping import NO_GROUP
from fastnoisy.shards.leaks import announce_leaks, kept_out, separate
from fastnoisy.shards.packing import PLACE_COLUMNS, HeldOut, Receipt, receipt_column
from fastnoisy.shards.source_columns import read_column, write_columns
from fastnoisy.shards.sources.listing import Listing
from fastnoisy.shards.sources.table_labels import refuse_ambiguous
from fastnoisy.shards.user_groups import group_cells, numbered
from fastnoisy.storage.files import atomic, file_entry, local_copy, read_json_lines, write_json, write_json_lines
from fastnoisy.storage.urls import Place

NEXT_INDEX = "index.next.parquet"
_LABELS = ("given", "verified", "oracle")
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
        labels = {name: table[getattr(listing, name)] for name in _LABELS}
        return replace(listing, classes=list(numbers), **labels)

    def _keys(self, listing: Listing) -> pa.Array:
        prefix, nothing = (pa.scalar(text, pa.large_string()) for text in (self.settings.key_prefix, ""))
        return pc.binary_join_element_wise(prefix, listing.keys, nothing) if self.settings.key_prefix else listing.keys

    def _known(self, listing: Listing, column: str, missing: int) -> np.ndarray:
        ids = pc.index_in(self._keys(listing), self.index["key"])
        return self.index[column].take(ids).fill_null(missing).to_numpy()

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
        return numbered(pa.chunked_array([*old, *group_cells(listing, name).take(rows).chunks], pa.large_string()))

    def in_other_splits(self, listing: Listing) -> tuple[np.ndarray, list[str]]:
        """Return the listing's rows whose keys the data set has in another split, and those splits."""
        known = self.splits_of(listing)
        differs = np.where(known == LEFT_OUT, listing.split == TEST, known != listing.split)  # none leaves test
        rows = np.flatnonzero(differs & (known != _UNKNOWN))
        return rows, ["no split" if split == LEFT_OUT else SPLITS[split] for split in known[rows].tolist()]

    def held_out(self, receipts: list[Receipt]) -> HeldOut:
        """Return the data set's val and test images, with those of the new shards."""
        old = self.index.select(["digest", "fingerprint"]).filter(pc.greater(self.index["split"], TRAIN))
        digests = [old["digest"].to_numpy(), receipt_column(receipts, "digest")]
        fingerprints = [fingerprint_rows(old["fingerprint"]), *(r.fingerprints for r in receipts)]
        return HeldOut(np.concatenate(digests), np.concatenate(fingerprints))

    def name_columns_file(self, foreign: set[str]) -> None:
        """Choose where the new samples' other columns go, passing over the names that `foreign` files have."""
        taken = foreign | {entry["name"] for entry in self.manifest.get("columns", [])}
        names = (f"columns-{number:06d}.parquet" for number in itertools.count())
        self.columns_name = next(name for name in names if name not in taken)

    def next_number(self, prefix: str) -> int:
        names = (shard["name"].removesuffix(".tar").partition("-") for shard in self.manifest["shards"])
        return max((int(number) + 1 for split, _, number in names if split == prefix), default=0)

    def add(self, source: Place, listing: Listing, receipts: list[Receipt]) -> None:
        """Take the shards in. Until the manifest is written, readers see the data set as it was."""
        packed = [receipt for receipt in receipts if receipt.entry]
        before = len(self.index)
        rows = receipt_column(packed, "row")
        index = _with_rows(self.index, self._new_rows(listing, packed)) if packed else self.index
        prefix = self.settings.key_prefix
        faults = [*listing.rejected, *(pair for receipt in receipts for pair in receipt.quarantined)]
        quarantined = sorted((prefix + key, reason) for key, reason in faults)
        total = self._write_quarantine(quarantined, index["key"][before:])
        if not len(index):
            raise FastnoisyError(f"{source} has no usable image. {self._summarise(quarantined)}")
        index, leaks = separate(
            index, self.grouped, self.user_groups(listing, rows), keep_leaks=self.settings.keep_leaks
        )
        leaks += kept_out(index, [(prefix + key, twin) for receipt in receipts for key, twin in receipt.leaked])
        duplicates = report_duplicates(self.folder, index, listing.classes, leaks, earlier=before > 0)
        self.manifest |= {
            "format_version": FORMAT_VERSION,
            "classes": listing.classes,
            "settings": {name: self.manifest["settings"].get(name) for name in _FIXED_SETTINGS} | self._remembered,
            "rows": self.rows + len(listing.keys),
            "sizes": sorted({*self.sizes, len(index)}),
            "quarantined": total,
            "duplicates": duplicates,
            "shards": self.manifest["shards"] + [receipt.entry for receipt in packed],
        }
        self._write_columns(listing, rows, before)
        self._write_index(index)

        say(f"Wrote {len(index) - before} samples in {len(packed)} shards to {self.folder}.")
        if (
            repeats := len(listing.keys)
            - (len(index) - before)
            - sum(len(r.quarantined) + len(r.leaked) for r in receipts)
        ):
            say(
                f"{repeats} samples were there already, and keep their labels. "
                "`fastnoisy relabel` applies a table of path, action and label."
            )
        if quarantined:
            say(self._summarise(quarantined))
        if duplicates["groups"]:
            say("{groups} images occur more than once, {conflicting} with conflicting labels.".format(**duplicates))
        announce_leaks(leaks)

    def _new_rows(self, listing: Listing, packed: list[Receipt]) -> pa.Table:
        columns: dict[str, Any] = dict(zip(PLACE_COLUMNS, np.concatenate([r.places for r in packed]).T, strict=True))
        rows = columns.pop("row")
        sizes = [len(receipt.places) for receipt in packed]
        columns |= {name: getattr(listing, name)[rows] for name in ("split", "verified", "oracle")}
        is_junk = np.where(columns["verified"] != ABSENT, columns["verified"], columns["given"]) == JUNK
        columns |= {name: pa.array(columns[name], mask=is_junk | (columns[name] < 0)) for name in _LABELS}
        columns["key"] = self._keys(listing).take(rows)
        columns["id"] = len(self.index) + np.arange(len(rows))
        columns["shard"] = len(self.manifest["shards"]) + np.repeat(np.arange(len(packed)), sizes)
        columns["group"] = np.full(len(rows), NO_GROUP)
        columns["fingerprint"] = fingerprint_column(np.concatenate([receipt.fingerprints for receipt in packed]))
        table = pa.table(columns, INDEX_SCHEMA)
        if is_junk.any():
            table = table.append_column(JUNK_COLUMN, pa.array(is_junk))
        if self.settings.group_column:
            table = table.append_column(JOINED_GROUP_COLUMN, table["group"])
        return table

    def _write_columns(self, listing: Listing, rows: np.ndarray, first_id: int) -> None:
        if len(rows) and listing.extras is not None and listing.extras.num_columns:
            entry = write_columns(self.folder / self.columns_name, listing.extras.take(rows), first_id)
            self.manifest["columns"] = [*self.manifest.get("columns", []), entry]

    def _write_index(self, index: pa.Table) -> None:
        """Never overwrite the index that the manifest names: an append goes by way of a second name."""
        detour = self.manifest.get("index", {}).get("name") == INDEX
        with atomic(self.folder / (name := NEXT_INDEX if detour else INDEX)) as temporary:
            pq.write_table(index, temporary, use_dictionary=["split", *_LABELS], write_statistics=_NUMBERS)
            self.manifest["index"] = file_entry(name, temporary)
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
            old = pa.array([key.encode(errors="replace") for key in merged], pa.large_string())
            for key in added.filter(pc.is_in(added, old)).to_pylist():
                merged.pop(key, None)
        merged |= dict(quarantined)
        write_json_lines(path, ({"path": key, "reason": reason} for key, reason in sorted(merged.items())))
        return len(merged)

    def _summarise(self, quarantined: list[tuple[str, str]]) -> str:
        examples = {reason: key for key, reason in reversed(quarantined)}
        counts = Counter(reason for _, reason in quarantined).most_common()
        shown = counts[:5] + [pair for pair in counts[5:] if pair[0].startswith("the tar ")][:20]
        lines = [f"  {count} x {reason}, such as {examples[reason]!r}" for reason, count in shown]
        return "\n".join([f"Quarantined {len(quarantined)} files, all listed in {self.folder / QUARANTINE}:", *lines])


def _with_rows(index: pa.Table, rows: pa.Table) -> pa.Table:
    """Join the tables. Either may lack an optional column."""
    index = pa.concat_tables([index, rows], promote_options="default")
    if JUNK_COLUMN in index.column_names:
        place = index.schema.get_field_index(JUNK_COLUMN)
        index = index.set_column(place, JUNK_COLUMN, index[JUNK_COLUMN].fill_null(False))
    return index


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
