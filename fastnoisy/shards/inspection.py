"""`fastnoisy inspect`: what a data set holds."""

from itertools import islice
from typing import Any

import numpy as np

from fastnoisy.console import say
from fastnoisy.shards.checking import check_files
from fastnoisy.shards.counts import count_samples
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, QUARANTINE
from fastnoisy.shards.oracle import oracle_labels
from fastnoisy.shards.sources.listing import Listing
from fastnoisy.storage.files import read_json_lines
from fastnoisy.storage.urls import PathLike

_LISTED = 10
_CLASSES_LISTED = 20


def inspect(data: PathLike, *, verify: bool = False) -> dict[str, Any]:
    """Return the counts, the class balance and the noise among verified samples. `verify` checks every checksum."""
    dataset = Dataset(data)
    if verify:
        manifest = dataset.manifest
        files = [manifest["index"], *manifest["shards"], *manifest.get("columns", [])]
        check_files(dataset.folder, files, checksums=True)
    given = dataset.labels.given
    return {
        **count_samples(dataset),
        "quarantined": dataset.manifest["quarantined"],
        "quarantine_examples": list(islice(read_json_lines(dataset.folder / QUARANTINE), _LISTED)),
        "duplicates": dataset.manifest.get("duplicates"),
        "columns": dataset.source_columns,
        "noise": _noise(dataset.classes, given, dataset.labels.without_reviewed().verified),
        "oracle_noise": _noise(dataset.classes, given, oracle_labels(dataset)),
        "shards": len(dataset.manifest["shards"]),
        "bytes": sum(shard["bytes"] for shard in dataset.manifest["shards"]),
        "format_version": dataset.manifest["format_version"],
        "checksums_verified": verify,
    }


def say_what_was_read(listing: Listing, report: dict[str, Any]) -> None:
    """End `shard` with what shows a misreading. `report` is the data set's inspection."""
    if listing.layout:
        say(f"Read {listing.layout}.")
    classes = report["classes"]
    more = f", and {len(classes) - _CLASSES_LISTED:,} more" if len(classes) > _CLASSES_LISTED else ""
    say(f"{len(classes):,} classes: {', '.join(map(repr, classes[:_CLASSES_LISTED]))}{more}.")
    splits = []
    for name, counts in report["splits"].items():
        states = [f"{counts[state]:,} {state}" for state in ("verified", "unlabelled", "junk") if counts.get(state)]
        splits.append(f"{name} {counts['samples']:,}" + (f" ({', '.join(states)})" if states else ""))
    say(f"Splits: {'; '.join(splits)}.")
    if listing.unlisted:
        examples = ", ".join(map(repr, listing.unlisted_examples[:3]))
        say(f"No row names {listing.unlisted:,} of the source's images, such as {examples}. They are left out.")


def _noise(classes: list[str], given: np.ndarray, truth: np.ndarray) -> dict[str, Any] | None:
    both = (given != ABSENT) & (truth != ABSENT)
    if not both.any():
        return None
    wrong = both & (given != truth)
    pairs, counts = np.unique(truth[wrong].astype(np.int64) * len(classes) + given[wrong], return_counts=True)
    confusions = [
        {"true": classes[pairs[i] // len(classes)], "given": classes[pairs[i] % len(classes)], "count": int(counts[i])}
        for i in np.argsort(-counts, kind="stable")[:_LISTED]
    ]
    return {"samples": int(both.sum()), "rate": float(wrong.sum() / both.sum()), "confusions": confusions}
