"""Reading --group-column."""

import numpy as np
import pyarrow as pa

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.format import TRAIN
from fastnoisy.shards.grouping import NO_GROUP
from fastnoisy.shards.source_columns import spelling_in
from fastnoisy.shards.sources.listing import Listing


def group_cells(listing: Listing, name: str) -> pa.ChunkedArray:
    """Return the group column's text for each row."""
    if listing.extras is None or not listing.extras.num_columns:
        raise FastnoisyError(
            f"The groups come from the column {name!r}, and the source has no columns but paths, labels and splits. "
            "Give it as a table with that column. An empty cell is a group of its own."
        )
    if (spelling := spelling_in(listing.extras.column_names, name)) is None:
        raise FastnoisyError(f"--group-column: {unknown('column', name, listing.extras.column_names)}")
    return listing.extras[spelling].cast(pa.large_string())


def numbered(cells: pa.ChunkedArray) -> np.ndarray:
    """Return a number for each distinct text, and NO_GROUP for an empty cell."""
    return cells.combine_chunks().dictionary_encode().indices.fill_null(NO_GROUP).to_numpy()


def check_groups(listing: Listing, name: str, *, keep_leaks: bool) -> None:
    """Refuse a source whose own splits so ignore the groups that most of train would be left out as a leak."""
    groups = numbered(group_cells(listing, name))
    in_train = listing.split == TRAIN
    leaking = int(np.isin(groups[in_train], groups[~in_train & (groups != NO_GROUP)]).sum())
    if 2 * leaking > in_train.sum() and not keep_leaks:
        raise FastnoisyError(
            f"{leaking:,} of the source's {in_train.sum():,} training images have a {name!r} that its val or test has "
            "too. Remove the source's splits and draw new ones with --val-fraction and --test-fraction, or keep them "
            "as they are with --keep-leaks."
        )
