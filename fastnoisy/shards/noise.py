"""Synthetic label noise for experiments."""

from dataclasses import dataclass, replace

import numpy as np

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.hashing import stratified, uniform
from fastnoisy.shards.format import ABSENT, SPLITS
from fastnoisy.shards.labels import Labels
from fastnoisy.shards.sources.listing import Listing


@dataclass(frozen=True)
class SymmetricNoise:
    """Each label moves, with probability `rate`, to one of the other classes."""

    rate: float

    def corrupt(self, truth: np.ndarray, classes: int, seed: int) -> np.ndarray:
        rows = np.arange(len(truth))
        shift = 1 + (uniform(rows, seed, "noise shift") * (classes - 1)).astype(truth.dtype)
        return np.where(uniform(rows, seed, "noise") < self.rate, (truth + shift) % classes, truth)


def parse_noise(text: str) -> SymmetricNoise:
    kind, _, rate = text.partition(":")
    if kind != "symmetric":
        raise unknown("kind of noise", kind, ["symmetric"])
    try:
        if 0 <= float(rate) <= 1:
            return SymmetricNoise(float(rate))
    except ValueError:
        pass
    raise FastnoisyError(f"The noise {text!r} needs a rate from 0 to 1, as in symmetric:0.4.")


def add_noise(listing: Listing, noise: SymmetricNoise, verified_fraction: float, seed: int) -> Listing:
    """Take the source's labels as true, and draw new given labels from them.

    Val and test keep the truth as verified labels. In train it becomes the oracle label, and a part is revealed.
    """
    truth = Labels(listing.given, listing.verified).best()
    in_train = listing.split == SPLITS.index("train")
    train = np.flatnonzero(in_train)
    revealed = stratified(train, truth[train], round(verified_fraction * len(train)), seed, "verified")
    verified = np.where(in_train, ABSENT, truth)
    verified[revealed] = truth[revealed]
    given = noise.corrupt(truth, len(listing.classes), seed)
    return replace(listing, given=given, verified=verified, oracle=np.where(in_train, truth, ABSENT))
