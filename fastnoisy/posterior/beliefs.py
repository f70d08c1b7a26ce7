"""A samples x classes table that keeps a few candidate classes for each sample."""

from typing import NamedTuple

import torch

from fastnoisy.models.confusion import Confusion
from fastnoisy.models.sums import sum_by
from fastnoisy.shards.format import ABSENT

_ROUNDING = 1e-6
"""What a row of float32 probabilities may lack of 1 by rounding alone."""


class Beliefs(NamedTuple):
    """A probability, or a logit, for each of a sample's candidate classes. Both tensors are (sample, candidate).

    Inside this package, the last candidate is junk, under the number after the last class. What the package returns
    has no such column, and a row sums to 1 less the probability of junk.
    """

    classes: torch.Tensor
    values: torch.Tensor

    @classmethod
    def certain(cls, labels: torch.Tensor) -> "Beliefs":
        return cls(labels[:, None], torch.ones(len(labels), 1, device=labels.device))

    def with_values(self, values: torch.Tensor) -> "Beliefs":
        return Beliefs(self.classes, values)

    def rows(self, chosen: torch.Tensor | slice) -> "Beliefs":
        return Beliefs(self.classes[chosen], self.values[chosen])

    def without_junk(self) -> "Beliefs":
        return Beliefs(self.classes[:, :-1], self.values[:, :-1])

    def softmax(self) -> "Beliefs":
        return self.with_values(self.values.softmax(1))

    def junk(self) -> torch.Tensor:
        """Return the probability of being in no class: what each row lacks of 1."""
        lacking = 1 - self.values.sum(1)
        return torch.where(lacking > _ROUNDING, lacking, 0)

    def likeliest(self) -> torch.Tensor:
        return self.classes.gather(1, self.values.argmax(1, keepdim=True))[:, 0]

    def settled(self, labels: torch.Tensor) -> "Beliefs":
        """Return these probabilities, made certain of `labels` where a sample has one."""
        certain = (self.classes == labels[:, None]).float()
        return self.with_values(torch.where((labels != ABSENT)[:, None], certain, self.values))

    def dense(self, count: int) -> torch.Tensor:
        return self.values.new_zeros(len(self.values), count).scatter_add_(1, self.classes, self.values)

    def of(self, labels: torch.Tensor) -> torch.Tensor:
        """Return each sample's value for its label."""
        return (self.values * (self.classes == labels[:, None])).sum(1)

    def totals(self, count: int) -> torch.Tensor:
        """Return the values added up by class."""
        return sum_by(self.classes.flatten(), self.values.flatten(), count)

    def joint(self, labels: torch.Tensor, count: int) -> Confusion:
        """Return the values added up by [class, label]. Samples with no label are left out."""
        labels = labels[:, None]
        return Confusion.counted(self.classes, labels.clamp(min=0), self.values * (labels != ABSENT), count)
