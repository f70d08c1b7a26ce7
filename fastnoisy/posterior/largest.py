"""The few largest values in each of many long rows. On a CPU, `topk` costs more than the product that fills them."""

import math

import torch

_SMALLEST_GROUP = 4
"""Smaller groups save less than the second search costs."""


def largest(values: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return what `topk` does, in any order.

    The columns are dealt into groups, whose maxima are quick to find. The largest values are in the groups that have
    the largest maxima, so only those are searched.
    """
    width = values.shape[1]
    size = math.isqrt(width // max(count, 1))  # which makes the two searches equally long
    if size < _SMALLEST_GROUP:
        return values.topk(count, sorted=False)
    groups = width // size
    maxima = values[:, : size * groups].unflatten(1, (size, groups)).amax(1)
    best_groups = maxima.topk(count, sorted=False).indices
    members = best_groups[:, None] + groups * torch.arange(size, device=values.device)[:, None]
    ungrouped = torch.arange(size * groups, width, device=values.device).expand(len(values), -1)
    columns = torch.cat([members.flatten(1), ungrouped], 1)
    found, places = values.gather(1, columns).topk(count, sorted=False)
    return found, columns.gather(1, places)
