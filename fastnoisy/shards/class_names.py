"""The names that a data set's classes have had, and what merging and junking made of each.

A name that was merged or junked is never used again by a later version, so it means the same in all of them.
"""

import itertools
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.format import MAX_CLASSES
from fastnoisy.shards.sources.listing import class_name


@dataclass(frozen=True)
class ClassChanges:
    merged: dict[str, str] = field(default_factory=dict)
    """The class that each one goes into. Where that is no class yet, this is a renaming."""
    junked: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)


NO_CHANGES = ClassChanges()


class ClassNames:
    def __init__(self, stored: list[str], lineage: list[dict[str, Any]]) -> None:
        """`stored` has the index's classes, and `lineage` the history's entries, the oldest first."""
        self._successors: dict[str, str | None] = {}
        names: list[str] = []
        taken = 0
        for changes in (version["classes"] for version in lineage if "classes" in version):
            # Classes that were appended after a version come after those that it added, so no append moves a number.
            names += stored[taken : changes["stored"]]
            taken = changes["stored"]
            known = set(names)
            renamed = {old: new for old, new in changes["merged"].items() if new not in known}
            names = [*(each for name in names for each in (name, renamed.get(name, name))), *changes["added"]]
            names = list(dict.fromkeys(names))
            self._successors |= changes["merged"] | dict.fromkeys(changes["junked"])
        self.in_use = [name for name in dict.fromkeys([*names, *stored[taken:]]) if name not in self._successors]
        """The classes that were neither merged nor junked, in order. Some may have been emptied."""

    def __iter__(self) -> Iterator[str]:
        """Yield every name, with those that were merged or junked."""
        return itertools.chain(self.in_use, self._successors)

    def follow(self, name: str) -> str | None:
        """Return the name that a class now goes by, or None if it became junk."""
        while name in self._successors:
            if (successor := self._successors[name]) is None:
                return None
            name = successor
        return name

    def check(self, changes: ClassChanges, classes: list[str]) -> None:
        """Refuse changes that cannot be made to `classes`, which are the current ones."""
        if changes == NO_CHANGES:
            return
        current = set(classes)
        leaving = {*changes.merged, *changes.junked}
        for name in [*changes.merged, *changes.junked, *changes.merged.values(), *changes.added]:
            if (successor := self.follow(name)) != name:
                fate = "became junk" if successor is None else f"was merged into {successor!r}"
                raise FastnoisyError(
                    f"The class {name!r} {fate}. To have it back, go to an earlier label version with "
                    "`fastnoisy relabel DATA --use N`."
                )
            if name in leaving and name not in current:
                raise unknown("class", name, classes)
        refuse_contradictions({"--merge": changes.merged, "--junk": changes.junked, "--add": changes.added})
        if present := [name for name in changes.added if name in current]:
            raise FastnoisyError(f"{present[0]!r} is a class already, so it cannot be added.")
        if junked := leaving.intersection(changes.merged.values()):
            raise FastnoisyError(f"Nothing can be merged into {min(junked)!r}, which is merged or junked too.")
        staying = [name for name in classes if name not in leaving]
        new = [name for name in dict.fromkeys([*changes.merged.values(), *changes.added]) if name not in current]
        check_new_names(new, staying)
        if not 2 <= (count := len(staying) + len(new)) <= MAX_CLASSES:
            raise FastnoisyError(f"A data set needs 2 to {MAX_CLASSES} classes, and this change would leave {count}.")


def check_new_names(new: Iterable[str], classes: Iterable[str]) -> None:
    spellings = {name.casefold(): name for name in classes}
    for name in new:
        if not name.strip() or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
            raise FastnoisyError(f"{name!r} cannot be a class's name. Give one that is not blank, in printable text.")
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise FastnoisyError(
                f"The classes {other!r} and {name!r} would differ only in letter case. Spell one class one way."
            )


def refuse_contradictions(names_by_flag: Mapping[str, Iterable[str]]) -> None:
    flags: dict[str, str] = {}
    for flag, names in names_by_flag.items():
        for name in names:
            if (other := flags.setdefault(name, flag)) != flag:
                raise FastnoisyError(f"Both {other} and {flag} name the label {name!r}. Keep one of them.")


def spelt(name: str, known: Collection[str]) -> str:
    """Return a name that the user typed as it stands if it is known, and otherwise as a source's label is read."""
    return name if name in known else class_name(name) or ""


def merge_texts(merges: Mapping[str, str] | Iterable[str] | str) -> tuple[str, ...]:
    """Return what Python callers may give for --merge as the command line's OLD=NEW."""
    if isinstance(merges, Mapping):
        return tuple(f"{old}={new}" for old, new in merges.items())
    return (merges,) if isinstance(merges, str) else tuple(merges)


def parse_merges(texts: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Read OLD=NEW. A name may hold an equals sign too, so the sign that counts is the one after a known name."""
    merges: dict[str, str] = {}
    for text in texts:
        signs = [place for place, character in enumerate(text) if character == "="]
        readings = [(spelt(text[:sign], known), spelt(text[sign + 1 :], known)) for sign in signs]
        old, new = max(readings, key=lambda pair: (pair[0] in known, pair[1] in known), default=("", ""))
        if not (old and new):
            raise FastnoisyError(f"--merge takes OLD=NEW, as in --merge Blouse=Shirt, and not {text!r}.")
        if merges.setdefault(old, new) != new:
            raise FastnoisyError(f"--merge puts {old!r} into both {merges[old]!r} and {new!r}. Keep one of them.")
    return follow_chains(merges)


def follow_chains(merges: dict[str, str]) -> dict[str, str]:
    """Turn a=b and b=c into a=c and b=c."""
    ends = {}
    for old, new in merges.items():
        passed = {old}
        while new in merges:
            if new in passed:
                raise FastnoisyError(f"--merge puts {new!r} into itself. Name the class that is to stay after the =.")
            passed.add(new)
            new = merges[new]
        ends[old] = new
    return ends
