"""Shaping a source's labels as it is sharded: merging classes, and setting labels aside as junk or as no label."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.settings import ShardSettings
from fastnoisy.shards.class_names import (
    ClassNames,
    check_new_names,
    follow_chains,
    parse_merges,
    refuse_contradictions,
    spelt,
)
from fastnoisy.shards.format import ABSENT, JUNK, renumbering
from fastnoisy.shards.sources.listing import Listing
from fastnoisy.shards.sources.markers import DOUBTFUL_NAMES, find_markers
from fastnoisy.storage.table_reading import column_name

_REMEMBERED = ("group_column", "val_fraction", "test_fraction", "min_class_size")
_SHOWN = 5


def with_remembered(settings: ShardSettings, earlier: dict[str, Any]) -> ShardSettings:
    """Fill in what an append leaves unset from the manifest's `earlier` settings, which are empty for a new set."""
    asked = settings.group_column
    if earlier and asked and column_name(asked) != column_name(earlier.get("group_column", "")):
        present = f"its groups from {earlier['group_column']!r}" if "group_column" in earlier else "no group column"
        raise FastnoisyError(
            f"The data set has {present}, and an append changes no group. Leave out --group-column, or shard all the "
            "images into a new folder."
        )
    unset = [name for name in _REMEMBERED if getattr(settings, name) is None and name in earlier]
    settings = replace(settings, **{name: earlier[name] for name in unset})
    if (settings.val_fraction or 0) + (settings.test_fraction or 0) >= 1:
        raise FastnoisyError("--val-fraction and --test-fraction leave nothing for train. Lower them.")
    return settings


def shape_labels(
    listing: Listing, settings: ShardSettings, earlier: dict[str, Any], names: ClassNames
) -> tuple[Listing, dict[str, Any]]:
    """Return the shaped listing, and the settings that the manifest keeps for the next append.

    `earlier` and `names` are the settings and the classes of the data set that is appended to.
    """
    rules = _rules(listing, settings, earlier, set(names.in_use))
    fates: dict[str, str | int] = dict.fromkeys(rules["unlabelled"], ABSENT)
    fates |= dict.fromkeys(rules["junk"], JUNK)
    fates |= {old: fates.get(new, new) for old, new in rules["merge"].items()}
    listing = _with_fates(listing, fates)
    if settings.min_class_size:
        listing = _without_small_classes(listing, settings.min_class_size, set(names))
    values = {name: getattr(settings, name) for name in _REMEMBERED if getattr(settings, name) is not None}
    return listing, values | {name: rule for name, rule in rules.items() if rule}


def _rules(listing: Listing, settings: ShardSettings, earlier: dict[str, Any], classes: set[str]) -> dict[str, Any]:
    """Return the remembered rules, with this call's on top."""
    remembered = [name for rule in ("merge", "junk", "unlabelled") for name in earlier.get(rule, ())]
    labels = dict.fromkeys([*listing.classes, *remembered, *sorted(classes)])
    merges = parse_merges(settings.merge, labels)
    junk = [spelt(name, labels) for name in settings.junk]
    unlabelled = [spelt(name, labels) for name in settings.unlabelled]
    unlabelled = [name for name in unlabelled if name in labels or not _is_marker(name)]
    named = {"--merge": list(merges), "--junk": junk, "--unlabelled": unlabelled}
    refuse_contradictions(named)
    for flag, names in named.items():
        for name in names:
            if name not in labels and name not in merges.values():
                raise FastnoisyError(f"{flag}: {unknown('label', name, labels)}")
            if name in classes:
                raise FastnoisyError(
                    f"{name!r} is a class of the data set, and {flag} would change it in the new samples alone. "
                    "Change it in all with `fastnoisy classes DATA --merge OLD=NEW` or `--junk LABEL`."
                )
    changed = {name for names in named.values() for name in names}
    staying = [name for name in labels if name not in changed and name not in remembered]
    check_new_names(merges.values(), staying)
    lapsed = changed | classes  # a label that `fastnoisy classes --add` has since made a class stays one
    older_merges = {old: new for old, new in earlier.get("merge", {}).items() if old not in lapsed}
    return {
        "merge": follow_chains(older_merges | merges),
        "junk": sorted(set(earlier.get("junk", ())) - lapsed | set(junk)),
        "unlabelled": sorted(set(earlier.get("unlabelled", ())) - lapsed | set(unlabelled)),
    }


def _is_marker(name: str) -> bool:
    """Whether a source may have read the label as none by itself, so that it is in no listing."""
    return not name or name.casefold() in DOUBTFUL_NAMES or bool(find_markers([name]))


def _with_fates(listing: Listing, fates: dict[str, str | int]) -> Listing:
    """Turn each label that has a fate into it: another class, JUNK or ABSENT."""
    if not fates.keys() & set(listing.classes):
        return listing
    outcomes = [fates.get(name, name) for name in listing.classes]
    classes = list(dict.fromkeys(outcome for outcome in outcomes if isinstance(outcome, str)))
    if not listing.has_class_list:
        classes.sort(key=int if all(name.isdecimal() for name in classes) else str)
    numbers = {name: number for number, name in enumerate(classes)}
    table = renumbering([numbers[outcome] if isinstance(outcome, str) else outcome for outcome in outcomes])
    return replace(
        listing,
        classes=classes,
        given=table[listing.given],
        verified=table[listing.verified],
        oracle=table[listing.oracle],
    )


def _without_small_classes(listing: Listing, least: int, established: set[str]) -> Listing:
    best = np.where(listing.verified != ABSENT, listing.verified, listing.given)
    counts = np.bincount(best[best >= 0], minlength=len(listing.classes)).tolist()
    small = {
        name: count
        for name, count in zip(listing.classes, counts, strict=True)
        if count < least and name not in established
    }
    if len(established.union(listing.classes) - small.keys()) < 2 <= len(listing.classes):
        raise FastnoisyError(
            f"A data set needs 2 classes, and --min-class-size {least} leaves fewer. Lower it to {sorted(counts)[-2]}."
        )
    if small:
        names = ", ".join(map(repr, list(small)[:_SHOWN])) + (", ..." if len(small) > _SHOWN else "")
        say(
            f"{len(small):,} labels have fewer than {least:,} samples ({names}), and are no classes. "
            f"Their {sum(small.values()):,} samples are junk."
        )
    return _with_fates(listing, dict.fromkeys(small, JUNK))
