"""Sums by an index that give the same bits in every run."""

import torch


def sum_by(index: torch.Tensor, values: torch.Tensor, count: int) -> torch.Tensor:
    """Return the rows of `values` added up by `index`, with the operation that is deterministic on their device."""
    totals = values.new_zeros(count, *values.shape[1:])
    if values.device.type == "cpu":
        return totals.index_add_(0, index, values)
    return totals.index_put_((index,), values, accumulate=True)
