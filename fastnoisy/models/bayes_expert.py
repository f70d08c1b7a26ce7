"""A confusion matrix as a layer. Its tensors have fixed shapes, so it can be saved, compiled and replayed."""

import torch
from torch import nn

from fastnoisy.distributed.world import World
from fastnoisy.models.confusion import EXACT_UP_TO, MOST_MISTAKES, Confusion
from fastnoisy.models.sums import sum_by

_ROWS_AT_ONCE = 1024


class BayesExpert(nn.Module):
    """Corrects a prediction with the given label: it adds trust x log T[true, given] to the logit of each class.

    The buffer called `name` has a column for each true class. With few classes, it has a row for each label. With many,
    it holds only a class's own label and its commonest wrong ones, and `labels` says which those are.
    """

    labels: torch.Tensor | None
    floor: torch.Tensor | None
    """What each true class gets from any other label."""

    def __init__(self, classes: int, name: str = "evidence") -> None:
        super().__init__()
        self.classes = classes
        self._name = name
        is_whole = classes <= EXACT_UP_TO
        shape = classes if is_whole else 1 + MOST_MISTAKES, classes
        self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("labels", None if is_whole else torch.full(shape, classes, dtype=torch.int32))
        self.register_buffer("floor", None if is_whole else torch.zeros(classes))
        self.register_load_state_dict_pre_hook(_before_loading)

    def assign(self, confusion: Confusion, trust: torch.Tensor | float = 1, least: float = 0) -> None:
        """Take on T. A probability below `least` counts as that."""
        for name, tensor in self._buffers_for(confusion, trust, least).items():
            self.get_buffer(name).copy_(tensor)

    def agree(self, world: World) -> None:
        """Take the main rank's matrix. Ranks whose sums differ in their last bits may list different labels."""
        for buffer in self.buffers(recurse=False):
            buffer.copy_(world.sum(buffer.clone() if world.is_main else torch.zeros_like(buffer)))

    def evidence_of(self, given: torch.Tensor) -> torch.Tensor:
        """Return trust x log T[true, given] as (sample, true class)."""
        values = getattr(self, self._name)
        if self.labels is None or self.floor is None:
            return values[given]
        # Each label in the batch gets a row. All other labels, and the filler, write to a spare last row.
        samples = len(given)
        row_of = torch.full((self.classes + 1,), samples, device=given.device)
        row_of[given] = torch.arange(samples, device=given.device)
        rows = self.floor.expand(samples + 1, -1).scatter(0, row_of[self.labels], values)
        return rows[row_of[given]]

    def forward(self, logits: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        return logits + self.evidence_of(given)

    def _buffers_for(self, confusion: Confusion, trust: torch.Tensor | float, least: float) -> dict[str, torch.Tensor]:
        def evidence(probabilities: torch.Tensor) -> torch.Tensor:
            return (trust * probabilities.clamp(min=least).log()).float()

        if self.labels is None:
            return {self._name: evidence(confusion.dense().T)}
        labels, probabilities, floor = _commonest_labels(confusion)
        return {self._name: evidence(probabilities), "labels": labels, "floor": evidence(floor)}

    def upgrade(self, saved: dict[str, torch.Tensor], prefix: str) -> None:
        """Put the whole matrix of a run of format version 1 or 2 into the present form, in place."""
        whole = saved.get(prefix + self._name)
        if self.labels is not None and whole is not None and whole.shape == (self.classes, self.classes):
            confusion = Confusion.of_rows(block.exp() for block in whole.T.split(_ROWS_AT_ONCE))
            saved |= {prefix + name: tensor for name, tensor in self._buffers_for(confusion, 1, 0).items()}


def upgrade_experts(network: nn.Module, saved: dict[str, torch.Tensor], prefix: str) -> None:
    """Upgrade the saved weights of every expert in `network`, in place. Loading them does so too."""
    for name, module in network.named_modules():
        if isinstance(module, BayesExpert):
            module.upgrade(saved, f"{prefix}{name}.")


def _before_loading(expert: BayesExpert, saved: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    expert.upgrade(saved, prefix)


def _commonest_labels(confusion: Confusion) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return labels and their probabilities as (place, true class), and each class's floor, which takes up the rest."""
    classes = confusion.classes
    order = confusion.excess.argsort(descending=True, stable=True)
    order = order[confusion.true[order].argsort(stable=True)]
    true = confusion.true[order]
    excess = confusion.excess[order]
    places = 1 + torch.arange(len(true), device=true.device) - torch.searchsorted(true, true)
    is_kept = places <= MOST_MISTAKES
    left_out = sum_by(true, excess * ~is_kept, classes)

    labels = true.new_full((1 + MOST_MISTAKES, classes), classes)  # the number after the last class is filler
    probabilities = confusion.floor.repeat(1 + MOST_MISTAKES, 1)
    labels[0] = torch.arange(classes, device=true.device)
    probabilities[0] = confusion.diagonal
    labels[places[is_kept], true[is_kept]] = confusion.given[order][is_kept]
    probabilities[places[is_kept], true[is_kept]] += excess[is_kept]
    return labels.int(), probabilities, confusion.floor + left_out / (classes - 1 - MOST_MISTAKES)
