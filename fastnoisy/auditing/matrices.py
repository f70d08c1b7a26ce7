"""Reading a user's matrix some rows at a time, so that a mapped one is never in memory whole."""

from collections.abc import Iterator

import numpy as np
import torch

_VALUES_AT_ONCE = 4_000_000
"""16 MB."""


def matrix_parts(
    matrix: np.ndarray, ids: np.ndarray, rows: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
    """Yield `ids` with their `rows`, which are the ids themselves by default. Half precision stays as it is."""
    rows = ids if rows is None else rows
    dtype = np.float16 if matrix.dtype == np.float16 else np.float32
    step = max(1, _VALUES_AT_ONCE // matrix.shape[1])
    for start in range(0, len(ids), step):
        part = slice(start, start + step)
        yield ids[part], torch.from_numpy(np.asarray(matrix[rows[part]], dtype))
