"""Dividing samples by group. Every held-out set, share and fold is drawn here, from the groups' numbers and no id."""

import numpy as np

from fastnoisy.randomness import hash_ids, stratified, uniform

LARGEST_GROUP_SHARE = 0.25
"""Of a held-out set. A larger group, such as a web site's placeholder image or one sender, would decide the score."""
_WEIGHT_OF_TOTAL = 4
"""Against the strata's counts, so that a draw reaches its size even where each group holds a single class."""
_MOST_SEARCHED = 5000
"""Groups that the search may change. Among more, the first draw is already near, by the law of large numbers."""
_MOST_PASSES = 4
_MOST_ATTEMPTS = 20


def lots(groups: np.ndarray, *key: int | str) -> np.ndarray:
    """Return a number in [0, 1) for each sample, which depends on its group alone."""
    return uniform(groups, *key)


def folds(groups: np.ndarray, count: int, *key: int | str) -> np.ndarray:
    """Return a fold for each sample, which depends on its group alone."""
    return (hash_ids(groups, *key) % np.uint64(count)).astype(np.int64)


def draw_groups(groups: np.ndarray, strata: np.ndarray, share: float, *key: int | str) -> np.ndarray:
    """Return a share of the samples' groups, at least one, with the same share of each stratum to within one group."""
    order = np.lexsort((strata, groups))
    numbers, firsts = np.unique(groups[order], return_index=True)
    count = min(max(1, round(share * len(numbers))), len(numbers))
    return stratified(numbers, strata[order][firsts], count, *key)


def draw_balanced(
    groups: np.ndarray, strata: np.ndarray, count: float, is_eligible: np.ndarray, *key: int | str
) -> np.ndarray:
    """Return groups that hold about `count` of the samples, and about the same share of each stratum.

    This is for groups of very different sizes, with several strata in each. It starts from a stratified draw, and
    then adds or removes single groups while that brings the counts nearer. Only eligible samples' groups are drawn.
    """
    numbers, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    strata = np.unique(strata, return_inverse=True)[1]
    candidates = _small_enough(np.setdiff1d(members, members[~is_eligible]), sizes, count)
    if not len(candidates):
        return numbers[:0]
    balance = _Balance(members, strata, count)
    # With few groups the search gets stuck more easily, and each attempt is cheap.
    attempts = range(np.clip(_MOST_SEARCHED // len(candidates), 1, _MOST_ATTEMPTS))
    outcomes = [balance.search(candidates[np.argsort(lots(numbers[candidates], *key, n))]) for n in attempts]
    return numbers[min(outcomes, key=lambda outcome: outcome[0])[1]]


def _small_enough(candidates: np.ndarray, sizes: np.ndarray, count: float) -> np.ndarray:
    """Pass over the groups that would dominate a draw of `count`, if the smaller ones hold twice as many samples."""
    ascending = np.sort(sizes[candidates])
    needed = ascending[: np.searchsorted(ascending.cumsum(), 2 * count) + 1].max(initial=0)
    return candidates[sizes[candidates] <= max(LARGEST_GROUP_SHARE * count, needed)]


class _Balance:
    """The search for groups whose counts by stratum are near the wanted ones, by a chi-squared distance."""

    def __init__(self, members: np.ndarray, strata: np.ndarray, count: float) -> None:
        self._members = members
        self._sizes = np.bincount(members)
        self._strata = strata
        self._wanted = np.bincount(strata) * count / len(strata)
        self._weights = 1 / (self._wanted + 1)
        self._total_weight = _WEIGHT_OF_TOTAL / (count + 1)
        # A sparse table of counts, with a row for each group.
        cells, self._counts = np.unique(members * len(self._wanted) + strata, return_counts=True)
        rows, self._columns = np.divmod(cells, len(self._wanted))
        self._starts = np.searchsorted(rows, np.arange(rows[-1] + 2))

    def search(self, candidates: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the distance that is reached, and whether each group is chosen. `candidates` are shuffled."""
        is_chosen = self._first_draw(candidates)
        missing = self._wanted - np.bincount(self._strata[is_chosen[self._members]], minlength=len(self._wanted))
        total = float(missing.sum())
        searched = self._worth_searching(candidates).tolist()
        for _ in range(_MOST_PASSES):
            before = is_chosen.copy()
            for group in searched:
                cells = slice(self._starts[group], self._starts[group + 1])
                columns = self._columns[cells]
                added = -self._counts[cells] if is_chosen[group] else self._counts[cells]
                size = int(added.sum())
                change = self._weights[columns] @ (added * (added - 2 * missing[columns]))
                if change + self._total_weight * size * (size - 2 * total) < -1e-9:  # a tie changes nothing
                    is_chosen[group] = not is_chosen[group]
                    missing[columns] -= added
                    total -= size
            if (is_chosen == before).all():
                break
        return float(self._weights @ missing**2 + self._total_weight * total**2), is_chosen

    def _worth_searching(self, candidates: np.ndarray) -> np.ndarray:
        """Return the largest groups, which upset the counts most, and as many others to even them out."""
        largest = np.argsort(-self._sizes[candidates], kind="stable")[: _MOST_SEARCHED // 2]
        others = np.setdiff1d(np.arange(len(candidates)), largest)[: _MOST_SEARCHED // 2]
        return candidates[np.union1d(largest, others)]

    def _first_draw(self, candidates: np.ndarray) -> np.ndarray:
        """Draw systematically, by stratum. A group's chance is the mean of the rates that its samples' strata need."""
        available = np.bincount(self._strata[np.isin(self._members, candidates)], minlength=len(self._wanted))
        rates = np.minimum(self._wanted / np.maximum(available, 1), 1)
        chances = np.bincount(self._members, rates[self._strata]) / self._sizes
        ordered = candidates[np.argsort(self._columns[self._starts[candidates]], kind="stable")]
        is_chosen = np.zeros(len(self._sizes), bool)
        is_chosen[ordered] = np.diff(chances[ordered].cumsum().round(), prepend=0) > 0
        return is_chosen
