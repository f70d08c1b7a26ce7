"""The labels that training may see."""

from dataclasses import dataclass

import numpy as np

from fastnoisy.shards.format import ABSENT


@dataclass(frozen=True)
class Labels:
    """Class numbers by dense id, ABSENT where a sample has none."""

    given: np.ndarray
    verified: np.ndarray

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
        return Labels(np.where(kept, self.given, ABSENT), np.where(kept, self.verified, ABSENT))

    def without_verified(self) -> "Labels":
        return Labels(self.given, np.full_like(self.verified, ABSENT))
