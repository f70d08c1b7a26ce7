"""When `auto` fits its posterior again, on the student's tuned features, and how far it believes the new one."""

import torch

from fastnoisy.posterior import Beliefs
from fastnoisy.shards.format import ABSENT

_WHEN_PRETRAINED = (0.5,)
_WHEN_FROM_SCRATCH = (0.3, 0.45, 0.6, 0.75)
"""Shares of the fine-tuning. A network learns what its labels have in common before it memorises the wrong ones."""
_USUAL_SHARE = 0.5
"""Of a sample's target. Tuned features have seen the labels, so the earlier posterior keeps the rest."""
_FAR_MORE = 2
"""Fits of one model differ by less than this factor in the noise that they find."""
_LITTLE_NOISE = 0.05
"""Below it, the ratio of two noise rates is mostly chance."""


def refresh_epochs(probes: int, tuning: int) -> set[int]:
    """Return the epochs that end with a refresh, in a run of `probes` and then `tuning` epochs."""
    shares = _WHEN_PRETRAINED if probes else _WHEN_FROM_SCRATCH
    ends = {max(round(share * tuning), 1) for share in shares}
    return {probes + end - 1 for end in ends if end < tuning or not probes}


def noise_found(posterior: Beliefs, given: torch.Tensor) -> torch.Tensor:
    """Return the share of the given labels that the posterior takes to be wrong."""
    has_label = given != ABSENT
    return ((1 - posterior.of(given)) * has_label).sum() / has_label.sum().clamp(min=1)


def share_of_refresh(earlier_noise: float, new_noise: float) -> float:
    """Return the new posterior's share of each target.

    Features that are still weak, or that have memorised the labels, make the labels look right. So a posterior that
    finds far less noise than the other gets no say.
    """
    if new_noise > _FAR_MORE * max(earlier_noise, _LITTLE_NOISE):
        return 1.0
    if earlier_noise > _FAR_MORE * max(new_noise, _LITTLE_NOISE):
        return 0.0
    return _USUAL_SHARE
