"""The labels that training may see."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from fastnoisy.shards.format import ABSENT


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

    def best(self) -> np.ndarray:
        """Return the verified label where there is one, and otherwise the given label."""
        return np.where(self.verified != ABSENT, self.verified, self.given)

    def with_given(self) -> np.ndarray:
        return np.flatnonzero(self.given != ABSENT)

    def with_verified(self) -> np.ndarray:
        return np.flatnonzero(self.verified != ABSENT)

    def with_both(self) -> np.ndarray:
        return np.flatnonzero((self.given != ABSENT) & (self.verified != ABSENT))

    def with_any(self) -> np.ndarray:
        return np.flatnonzero(self.best() != ABSENT)

    def only(self, ids: np.ndarray) -> "Labels":
        """Return the labels of `ids`, with every other sample's hidden."""
        kept = np.zeros(len(self.given), bool)
        kept[ids] = True
        return replace(
            self,
            given=np.where(kept, self.given, ABSENT),
            verified=np.where(kept, self.verified, ABSENT),
            reviewed=kept & self.reviewed,
            unlabelled=kept & self.unlabelled,
            junk=kept & self.junk,
        )

    def first(self, count: int) -> "Labels":
        """Return the labels of the ids below `count`."""
        names = ("given", "verified", "reviewed", "unlabelled", "junk")
        return replace(self, **{name: getattr(self, name)[:count] for name in names})

    def without_verified(self) -> "Labels":
        """Hide the verified labels. A reviewer's correction takes the place of the given label that it corrects."""
        given = np.where(self.reviewed, self.verified, self.given)
        return replace(self, given=given, verified=np.full_like(self.verified, ABSENT))

    def without_reviewed(self) -> "Labels":
        """Return the labels from which the noise can be estimated without bias."""
        return replace(
            self, verified=np.where(self.reviewed, ABSENT, self.verified), reviewed=np.zeros_like(self.reviewed)
        )
