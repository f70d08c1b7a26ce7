"""Synthetic label noise for experiments. A noisy label is a pure function of the seed, the row and the image."""

import io
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.randomness import draw_from_rows, stratified, uniform
from fastnoisy.shards.format import ABSENT, TRAIN
from fastnoisy.shards.sources.listing import Listing
from fastnoisy.storage.table_reading import open_text
from fastnoisy.storage.urls import locate

KINDS = ("symmetric", "pair", "asymmetric", "instance", "matrix")
_CIFAR10_MAP = {"truck": "automobile", "bird": "airplane", "deer": "horse", "cat": "dog", "dog": "cat"}
_THUMBNAIL = 8


@dataclass(frozen=True)
class Noise:
    kind: str
    rate: float
    classes: list[str]
    seed: int
    matrix: np.ndarray | None = None

    def corrupt(self, truth: np.ndarray, rows: np.ndarray, thumbnails: np.ndarray | None = None) -> np.ndarray:
        """Return the given labels. The `instance` kind needs each image's `thumbnail`."""
        count = len(self.classes)
        rates = np.full(len(rows), self.rate)
        if self.matrix is not None:
            return draw_from_rows(self.matrix, truth, rows, self.seed, "noise")
        if self.kind == "symmetric":
            wrong = (truth + 1 + (uniform(rows, self.seed, "noise shift") * (count - 1)).astype(truth.dtype)) % count
        elif self.kind == "instance":
            assert thumbnails is not None
            wrong = self._look_alikes(truth, thumbnails)
            # Some images are harder than others. The spread is symmetric, so the mean stays the rate.
            rates += min(self.rate, 1 - self.rate, 0.2) * np.sin(thumbnails @ self._projection[:, -1] * np.pi)
        else:
            wrong = self._partners[truth]
        return np.where(uniform(rows, self.seed, "noise") < rates, wrong, truth)

    @cached_property
    def _partners(self) -> np.ndarray:
        names = [name.casefold() for name in self.classes]
        if self.kind == "asymmetric" and len(names) == 10 and {*_CIFAR10_MAP, *_CIFAR10_MAP.values()} <= set(names):
            return np.array([names.index(_CIFAR10_MAP.get(name, name)) for name in names])
        return np.roll(np.arange(len(names)), -1)

    @cached_property
    def _projection(self) -> np.ndarray:
        shape = 3 * _THUMBNAIL**2, len(self.classes) + 1
        return (uniform(np.arange(np.prod(shape)), self.seed, "projection").reshape(shape) - 0.5) * 12**0.5

    def _look_alikes(self, truth: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
        """Similar images of one class go to the same wrong class."""
        turned = np.stack([np.roll(pixels, label) for pixels, label in zip(thumbnails, truth.tolist(), strict=True)])
        scores = turned @ self._projection[:, :-1]
        scores[np.arange(len(truth)), truth] = -np.inf
        return scores.argmax(1)


def thumbnail(encoded: bytes) -> np.ndarray:
    """Return an image's coarse pixels, with mean 0 and length 1."""
    image = Image.open(io.BytesIO(encoded))
    image.draft(None, (_THUMBNAIL, _THUMBNAIL))
    pixels = np.asarray(image.convert("RGB").resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX), float).ravel()
    return (pixels - pixels.mean()) / max(float(np.linalg.norm(pixels - pixels.mean())), 1e-9)


def parse_noise(text: str, classes: list[str] | None, seed: int) -> Noise:
    """Read KIND:RATE or matrix:FILE. Without `classes`, only the text is checked."""
    kind, _, argument = text.partition(":")
    if kind not in KINDS:
        raise unknown("kind of noise", kind, KINDS)
    if kind == "matrix":
        return Noise(kind, 0, classes or [], seed, _read_matrix(argument, classes))
    try:
        if 0 <= float(argument) <= 1:
            return Noise(kind, float(argument), classes or [], seed)
    except ValueError:
        pass
    raise FastnoisyError(f"The noise {text!r} needs a rate from 0 to 1, as in {kind}:0.4.")


def _read_matrix(name: str, classes: list[str] | None) -> np.ndarray:
    form = "It needs a row for each true class and a column for each given class, in the classes' order, numbers only."
    if not (path := locate(name)).is_file():
        raise FastnoisyError(f"The confusion matrix {name!r} does not exist. Write --noise matrix:FILE. {form}")
    with open_text(path) as file:
        rows = [cells for line in file if (cells := line.replace(",", " ").replace(";", " ").split())]
    try:
        matrix = np.array(rows, float).reshape(len(rows), len(rows))
    except ValueError:
        raise FastnoisyError(f"{path} is not a square of numbers. {form}") from None
    if classes is not None and len(matrix) != len(classes):
        raise FastnoisyError(f"{path} has {len(matrix)} rows, and the source {len(classes)} classes. {form}")
    if not (np.isfinite(matrix).all() and (matrix >= 0).all() and matrix.any(1).all()):
        raise FastnoisyError(f"Each row of {path} must hold counts or probabilities, and not be all zero.")
    return matrix / matrix.sum(1, keepdims=True)


def hide_truth(listing: Listing) -> Listing:
    """Take the source's best labels as true. Val and test keep them as verified; in train they become the oracle's."""
    truth = np.where(listing.oracle != ABSENT, listing.oracle, listing.given)
    truth = np.where(listing.verified != ABSENT, listing.verified, truth)
    in_train = listing.split == TRAIN
    # The packer corrupts the given labels. An unlabelled sample stays so, and junk stays junk.
    has_label = (listing.given != ABSENT) | (listing.verified != ABSENT)
    return replace(
        listing,
        given=np.where(has_label, truth, ABSENT),
        verified=np.where(in_train, ABSENT, truth),
        oracle=np.where(in_train, truth, ABSENT),
    )


def reveal(listing: Listing, fraction: float, seed: int) -> Listing:
    """Make a stratified share of the oracle labels verified."""
    hidden = np.flatnonzero(listing.oracle >= 0)
    revealed = stratified(hidden, listing.oracle[hidden], round(fraction * len(hidden)), seed, "verified")
    verified = listing.verified.copy()
    verified[revealed] = listing.oracle[revealed]
    return replace(listing, verified=verified)
