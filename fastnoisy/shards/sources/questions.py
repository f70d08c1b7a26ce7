"""Questioning a listing whose splits disagree on their classes, which is how most misread sources show."""

import re
import shlex
from collections.abc import Collection

import numpy as np

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import ABSENT, SPLITS, TEST, TRAIN, VAL
from fastnoisy.shards.sources.listing import Listing
from fastnoisy.storage.urls import Place

_SHOWN = 5


def question_classes(source: Place, listing: Listing, earlier_classes: Collection[str] = ()) -> None:
    """Question the classes of val and test that train lacks. `earlier_classes` are those of the data set appended to.

    Call it after classes are merged or set aside, and before any split is drawn. A rare class may well have no
    training image, so that is only said. Another spelling of a class, or a split made mostly of such classes, is
    refused.
    """
    in_train = listing.split == TRAIN
    trained = set(earlier_classes)
    for column in (listing.given, listing.verified, listing.oracle):
        numbers = np.flatnonzero(np.bincount(column[in_train & (column >= 0)]))
        trained.update(listing.classes[number] for number in numbers)
    if not trained:  # a set for scoring alone
        return
    by_root = {_root(name): name for name in sorted(trained)}
    best = np.where(listing.verified != ABSENT, listing.verified, listing.given)
    for split in (VAL, TEST):
        labels = best[(listing.split == split) & (best >= 0)]
        counts = {
            listing.classes[n]: int(count) for n, count in zip(*np.unique(labels, return_counts=True), strict=True)
        }
        strangers = sorted(counts.keys() - trained, key=lambda name: (-counts[name], name))
        if not strangers:
            continue
        for name in strangers:
            if twin := by_root.get(_root(name)):
                raise FastnoisyError(
                    f"{source} has the class {name!r} in {SPLITS[split]} and not in train, which has {twin!r}. If they "
                    f"are one class, add --merge {shlex.quote(f'{name}={twin}')}. If not, give it training images."
                )
        affected = sum(counts[name] for name in strangers)
        names = ", ".join(map(repr, strangers[:_SHOWN])) + (", ..." if len(strangers) > _SHOWN else "")
        finding = f"{affected} of the {len(labels)} labelled {SPLITS[split]} images are in classes that train lacks"
        if 2 * affected > len(labels) and not listing.has_class_list:
            raise FastnoisyError(
                f"{source}: {finding} ({names}), so no model could get them right. Train's first class is "
                f"{min(trained)!r}. If these are no classes, add --unlabelled {shlex.quote(strangers[0])}. If they are "
                "other names for train's, add --merge OLD=NEW. If their labels are in a table, name it as SOURCE."
            )
        say(f"{finding} ({names}). A model will get them all wrong; --merge and --junk can move them.")


def _root(name: str) -> str:
    """Return what is left of a class name without case, separators, leading zeros and a plural's s."""
    if name.isdecimal():
        return name.lstrip("0")
    return re.sub(r"(?<=\D)[\s_-]+|[\s_-]+(?=\D)|(?<=\w{3})s$", "", name.casefold())
