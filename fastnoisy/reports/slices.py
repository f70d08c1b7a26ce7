"""`eval --by`: scores for each value of a column of the source."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnoisy.errors import FastnoisyError
from fastnoisy.reports import measures
from fastnoisy.training.predictions import Predictions, accuracy

MOST_VALUES = 10_000
"""A column with more is an id or a URL, whose slices would be single images."""
_MOST_FRACTIONS = 20
"""More different numbers than this, if they are not all whole, are a measurement. It is cut into ranges."""
_RANGES = 10


@dataclass(frozen=True)
class Slices:
    names: list[str]
    members: np.ndarray
    """For each sample, the place of its slice in `names`."""

    @classmethod
    def of(cls, name: str, column: pa.ChunkedArray) -> "Slices":
        """Take the samples' cells. The empty ones are a slice too, called ""."""
        cells = column.cast(pa.large_string()).combine_chunks()
        if (numbers := _measurements(cells)) is not None:
            return cls._of_ranges(numbers)
        cells = cells.fill_null("")
        values = cells.unique().sort()
        if len(values) > MOST_VALUES:
            raise FastnoisyError(
                f"--by {name} would make {len(values):,} slices, and the limit is {MOST_VALUES:,}. "
                "Name a column whose values many images share."
            )
        return cls(values.to_pylist(), pc.index_in(cells, values).to_numpy())

    @classmethod
    def _of_ranges(cls, numbers: np.ndarray) -> "Slices":
        """Cut at the deciles. A range includes its lower end, and the last one its upper end too."""
        is_known = np.isfinite(numbers)
        edges = np.unique(np.quantile(numbers[is_known], np.linspace(0, 1, _RANGES + 1), method="nearest"))
        names = [f"{low} to {high}" for low, high in pairwise(edges.tolist())]
        members = np.searchsorted(edges[1:-1], numbers, side="right")
        return cls([*names, ""], np.where(is_known, members, len(names)))

    def score(self, predictions: Predictions) -> dict[str, dict[str, Any]]:
        order = np.argsort(self.members, kind="stable")
        ends = np.bincount(self.members, minlength=len(self.names)).cumsum()
        parts = zip(self.names, np.split(order, ends[:-1]), strict=True)
        return {name: _score(predictions[rows]) for name, rows in parts if len(rows)}


def _measurements(cells: pa.Array) -> np.ndarray | None:
    """Return the cells as numbers, with NaN for the empty ones, if they are to be cut into ranges."""
    try:
        numbers = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    values = np.unique(numbers[np.isfinite(numbers)])
    return numbers if len(values) > _MOST_FRACTIONS and (values % 1).any() else None


def _score(predictions: Predictions) -> dict[str, Any]:
    calibration = {"calibration_error": measures.calibration_error(predictions)}
    return accuracy(predictions.right) | measures.macro_averages(predictions) | calibration
