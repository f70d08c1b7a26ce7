"""The labels that training may see."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from fastnoisy.shards.format import ABSENT
from fastnoisy.storage.arrays import count_where, ids_where, variant

_ALL = slice(None)


@dataclass(frozen=True)
class Labels:
    """Class numbers by dense id, ABSENT where a sample has none."""

    given: np.ndarray
    verified: np.ndarray
    reviewed: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """Where the verified label comes from `relabel`. Those samples were picked as suspects, and not at random.

    If it is left out, no sample is reviewed.
    """
    unlabelled: np.ndarray = field(default_factory=lambda: np.zeros(0, bool), kw_only=True)
    """Where a sample has no label, though it may belong to a class. Its given and verified labels are ABSENT."""
    junk: np.ndarray = field(default_factory=lambda: np.zeros(0, bool), kw_only=True)
    """Where a sample is in none of the classes. Its given and verified labels are ABSENT."""
    read_copies: Callable[[], np.ndarray] | None = field(default=None, kw_only=True)
    read_groups: Callable[[], np.ndarray] | None = field(default=None, kw_only=True)
    """Called only when the groups are needed: on a data set of format version 1, it reads every image."""
    holds_out_by_id: bool = field(default=True, kw_only=True)
    """Whether a method must hold samples out as it did before there were groups, for its run to resume."""

    def __post_init__(self) -> None:
        for name in ("reviewed", "unlabelled", "junk"):
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.zeros(len(self.given), bool))

    @property
    def copies(self) -> np.ndarray:
        """A number for each id, which the copies of one image share. Without `read_copies`, these are the groups."""
        read = self.read_copies or self.read_groups
        return np.arange(len(self.given)) if read is None else read()

    @property
    def groups(self) -> np.ndarray:
        """A number for each id, shared by what must stay on one side: copies, joined with the user's groups."""
        return self.copies if self.read_groups is None else self.read_groups()

    def best(self, ids: np.ndarray | slice = _ALL) -> np.ndarray:
        """Return the verified label where there is one, and otherwise the given label: of all samples, or of `ids`."""
        verified = self.verified[ids]
        return np.where(verified != ABSENT, verified, self.given[ids])

    def with_given(self) -> np.ndarray:
        return ids_where(len(self.given), self._has_given)

    def with_verified(self) -> np.ndarray:
        return ids_where(len(self.given), self._has_verified)

    def with_both(self) -> np.ndarray:
        return ids_where(len(self.given), lambda rows: self._has_given(rows) & self._has_verified(rows))

    def with_any(self) -> np.ndarray:
        return ids_where(len(self.given), self._has_any)

    def visible(self) -> np.ndarray:
        """Return the ids that have a label, are unlabelled or are junk: all but the hidden and the dropped ones."""
        return ids_where(len(self.given), lambda rows: self._has_any(rows) | self.unlabelled[rows] | self.junk[rows])

    def counts(self) -> dict[str, int]:
        """Return how many samples have a given label, and how many a verified one."""
        samples = len(self.given)
        return {"given": count_where(samples, self._has_given), "verified": count_where(samples, self._has_verified)}

    def _has_given(self, rows: slice) -> np.ndarray:
        return self.given[rows] != ABSENT

    def _has_verified(self, rows: slice) -> np.ndarray:
        return self.verified[rows] != ABSENT

    def _has_any(self, rows: slice) -> np.ndarray:
        return self._has_given(rows) | self._has_verified(rows)

    def only(self, ids: np.ndarray) -> "Labels":
        """Return the labels of `ids`, with every other sample's hidden."""
        kept = np.zeros(len(self.given), bool)
        kept[ids] = True

        def hidden(column: np.ndarray) -> np.ndarray:
            return variant(column, lambda rows: np.where(kept[rows], column[rows], ABSENT))

        def unset(flags: np.ndarray) -> np.ndarray:
            return variant(flags, lambda rows: kept[rows] & flags[rows])

        return replace(
            self,
            given=hidden(self.given),
            verified=hidden(self.verified),
            reviewed=unset(self.reviewed),
            unlabelled=unset(self.unlabelled),
            junk=unset(self.junk),
        )

    def first(self, count: int) -> "Labels":
        """Return the labels of the ids below `count`."""
        names = ("given", "verified", "reviewed", "unlabelled", "junk")
        return replace(self, **{name: getattr(self, name)[:count] for name in names})

    def without_verified(self) -> "Labels":
        """Hide the verified labels. A reviewer's correction takes the place of the given label that it corrects."""
        given = variant(self.given, lambda rows: np.where(self.reviewed[rows], self.verified[rows], self.given[rows]))
        return replace(self, given=given, verified=np.broadcast_to(np.array(ABSENT, given.dtype), given.shape))

    def without_reviewed(self) -> "Labels":
        """Return the labels from which the noise can be estimated without bias."""
        if not self.reviewed.any():
            return self
        verified = variant(self.verified, lambda rows: np.where(self.reviewed[rows], ABSENT, self.verified[rows]))
        return replace(self, verified=verified, reviewed=np.zeros(len(verified), bool))
