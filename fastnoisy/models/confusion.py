"""The sparse confusion matrix. It holds T[true, given] = P(given | true), or the counts that T is estimated from."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import torch

from fastnoisy.models.sums import sum_by

EXACT_UP_TO = 1024
"""With so few classes, a table of every pair takes 4 MB at most. It is the fastest index, and no pair is left out."""
MOST_MISTAKES = 63
"""With more classes, the wrong labels of a class that are told apart where a row has a fixed size."""
_NEGLIGIBLE = 1e-4
"""With more classes, a smaller share of a sample goes to its row's floor. On CIFAR-100, ten times this costs F1."""
_SLOTS_FOR_EACH_CELL = 16
"""In the filter that spares most pairs the search. One in so many of the unlisted pairs gets through."""


@dataclass(frozen=True)
class Confusion:
    """A classes x classes matrix. Off the diagonal, an entry is its row's floor, plus any listed excess."""

    diagonal: torch.Tensor
    floor: torch.Tensor
    cells: torch.Tensor
    """true x classes + given, sorted. None is on the diagonal."""
    excess: torch.Tensor

    @classmethod
    def symmetric(cls, classes: int, noise_rate: float, device: torch.device) -> "Confusion":
        ones = torch.ones(classes, device=device)
        no_cells = torch.zeros(0, dtype=torch.long, device=device)
        return cls(ones * (1 - noise_rate), ones * (noise_rate / (classes - 1)), no_cells, ones.new_zeros(0))

    @classmethod
    def counted(cls, true: torch.Tensor, given: torch.Tensor, weights: torch.Tensor, classes: int) -> "Confusion":
        """Add up the weights by [true, given]. The three tensors are broadcast to one shape."""
        true, given, weights = torch.broadcast_tensors(true, given, weights)
        if classes <= EXACT_UP_TO:
            table = sum_by((true * classes + given).flatten(), weights.flatten(), classes**2).view(classes, classes)
            diagonal = table.diagonal().clone()
            cells = table.fill_diagonal_(0).flatten().nonzero()[:, 0]
            return cls(diagonal, torch.zeros_like(diagonal), cells, table.flatten()[cells])
        is_right = true == given
        is_listed = (weights >= _NEGLIGIBLE) & ~is_right
        rest = sum_by(true.flatten(), weights.masked_fill(is_right | is_listed, 0).flatten(), classes)
        right = is_right.nonzero(as_tuple=True)
        listed = is_listed.nonzero(as_tuple=True)
        cells, excess = _add_up(true[listed] * classes + given[listed], weights[listed])
        return cls(sum_by(true[right], weights[right], classes), rest / (classes - 1), cells, excess)

    @classmethod
    def of_rows(cls, blocks: Iterable[torch.Tensor], rows: torch.Tensor | None = None) -> "Confusion":
        """Take a dense matrix, some rows at a time. Of many classes, a row's smaller entries become its floor.

        If the blocks have only some of the rows, `rows` says which. The others are those of the identity.
        """
        blocks = iter(blocks)
        first = next(blocks)
        classes = first.shape[1]
        kept = classes - 1 if classes <= EXACT_UP_TO else min(MOST_MISTAKES, classes - 1)
        numbers = torch.arange(classes, device=first.device)
        rows = numbers if rows is None else rows
        # They are made first: small results that stay between the blocks would keep those from reusing their memory.
        diagonal = first.new_ones(classes)
        floor = first.new_zeros(classes)
        values = first.new_zeros(classes, kept)
        given = numbers.new_zeros(classes, kept)
        for block in chain([first], blocks):
            true, rows = rows.tensor_split([len(block)])
            diagonal[true] = block.gather(1, true[:, None])[:, 0]
            wrong = block.scatter(1, true[:, None], 0)
            values[true], given[true] = wrong.topk(kept)
            floor[true] = wrong.scatter_(1, given[true], 0).sum(1) / max(classes - 1 - kept, 1)
        excess = values - floor[:, None]
        is_listed = excess > 0
        return cls(diagonal, floor, *_add_up((numbers[:, None] * classes + given)[is_listed], excess[is_listed]))

    @property
    def classes(self) -> int:
        return len(self.diagonal)

    @cached_property
    def true(self) -> torch.Tensor:
        """The row of each listed cell."""
        return self.cells // self.classes

    @cached_property
    def given(self) -> torch.Tensor:
        """The column of each listed cell."""
        return self.cells % self.classes

    def wrong(self) -> torch.Tensor:
        """Return each row's sum without the diagonal."""
        return self.floor * (self.classes - 1) + sum_by(self.true, self.excess, self.classes)

    def scaled(self, factors: torch.Tensor | float) -> "Confusion":
        """Multiply by one factor, or by one for each row."""
        factors = factors * torch.ones_like(self.floor)
        return Confusion(self.diagonal * factors, self.floor * factors, self.cells, self.excess * factors[self.true])

    def normalised(self) -> "Confusion":
        """Make each row sum to 1."""
        return self.scaled(1 / (self.diagonal + self.wrong()))

    def without_diagonal(self) -> "Confusion":
        return replace(self, diagonal=torch.zeros_like(self.diagonal))

    def __add__(self, other: "Confusion") -> "Confusion":
        listed = _add_up(torch.cat([self.cells, other.cells]), torch.cat([self.excess, other.excess]))
        return Confusion(self.diagonal + other.diagonal, self.floor + other.floor, *listed)

    def dense(self) -> torch.Tensor:
        """Return the whole matrix, which takes 40 GB at 100,000 classes."""
        table = self.floor[:, None].repeat(1, self.classes)
        table.view(-1)[self.cells] += self.excess
        table.diagonal().copy_(self.diagonal)
        return table

    def at(self, true: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """Return the entries [true, given]. The two tensors are broadcast to one shape."""
        cells = true * self.classes + given
        if self.classes <= EXACT_UP_TO:
            return self._table.take(cells)
        return torch.where(true == given, self.diagonal[given], self.floor.take(true) + self.excess_at(cells))

    def excess_at(self, cells: torch.Tensor) -> torch.Tensor:
        """Return the excess of any cells, which is 0 for those that are not listed."""
        result = self.excess.new_zeros(cells.shape)
        suspects = self._filter.take(cells & (len(self._filter) - 1)).nonzero(as_tuple=True)
        wanted = cells[suspects]
        places = torch.searchsorted(self.cells, wanted).clamp(max=len(self.cells) - 1)
        result[suspects] = self.excess[places] * (self.cells[places] == wanted)
        return result

    def draw(self, true: torch.Tensor, lots: torch.Tensor) -> torch.Tensor:
        """Return a label for each true class: the first at which the running sum of its row passes its lot."""
        excess_before = torch.nn.functional.pad(self.excess.double().cumsum(0), (1, 0))
        row_start = excess_before[torch.searchsorted(self.cells, true * self.classes)]
        floor = self.floor[true].double()
        low = torch.zeros_like(true)
        high = torch.full_like(true, self.classes - 1)
        for _ in range(self.classes.bit_length()):  # bisection
            middle = (low + high) // 2
            listed = excess_before[torch.searchsorted(self.cells, true * self.classes + middle, right=True)] - row_start
            running_sum = floor * (middle + 1) + listed + (self.diagonal[true] - floor) * (middle >= true)
            has_passed = running_sum > lots
            low = torch.where(has_passed, low, middle + 1)
            high = torch.where(has_passed, middle, high)
        return high

    @cached_property
    def _table(self) -> torch.Tensor:
        return self.dense()

    @cached_property
    def _filter(self) -> torch.Tensor:
        """Which values the last bits of a listed cell have. Its length is a power of 2."""
        slots = 1 << (_SLOTS_FOR_EACH_CELL * len(self.cells)).bit_length()
        return self.cells.new_zeros(slots, dtype=torch.bool).index_fill_(0, self.cells & (slots - 1), True)


def _add_up(cells: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the distinct cells, sorted, and the sum of the values in each."""
    distinct, places = cells.unique(return_inverse=True)
    return distinct, sum_by(places, values, len(distinct))
