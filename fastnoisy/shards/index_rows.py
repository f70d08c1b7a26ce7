"""The index's rows for newly packed samples."""

import numpy as np
import pyarrow as pa

from fastnoisy.shards.format import ABSENT, INDEX_SCHEMA, JUNK, JUNK_COLUMN
from fastnoisy.shards.grouping import NO_GROUP
from fastnoisy.shards.sources.listing import Listing
from fastnoisy.shards.sources.rows import LABELS
from fastnoisy.storage import spilling


def index_rows(
    listing: Listing, samples: pa.Table, keys: pa.ChunkedArray, *, first_id: int, first_shard: int
) -> pa.Table:
    """Take the receipts' samples, and their keys. They have no groups yet."""

    def numbers(block: pa.Table, places: slice) -> pa.Table:
        rows = block["row"].to_numpy()
        labels = {
            "given": block["given"].to_numpy(),
            "verified": listing.verified[rows],
            "oracle": listing.oracle[rows],
        }
        is_junk = np.where(labels["verified"] != ABSENT, labels["verified"], labels["given"]) == JUNK
        columns = {name: pa.array(labels[name], pa.int32(), mask=is_junk | (labels[name] < 0)) for name in LABELS}
        columns["id"] = first_id + places.start + np.arange(len(rows))
        columns["shard"] = first_shard + block["shard"].to_numpy()
        columns["split"] = listing.split[rows].astype(np.int8)
        columns["group"] = np.full(len(rows), NO_GROUP)
        columns[JUNK_COLUMN] = is_junk
        return pa.table(columns)

    made = spilling.spilled(map(numbers, spilling.blocks(samples), spilling.block_slices(len(samples))))
    columns = {name: table[name] for table in (samples, made) for name in table.column_names} | {"key": keys}
    table = pa.table([columns[name] for name in INDEX_SCHEMA.names], schema=INDEX_SCHEMA)
    return table.append_column(JUNK_COLUMN, made[JUNK_COLUMN]) if spilling.as_array(made[JUNK_COLUMN]).any() else table


def with_rows(index: pa.Table, rows: pa.Table) -> pa.Table:
    """Join the tables. Either may lack an optional column."""
    index = pa.concat_tables([index, rows], promote_options="default")
    if JUNK_COLUMN in index.column_names:
        place = index.schema.get_field_index(JUNK_COLUMN)
        index = index.set_column(place, JUNK_COLUMN, index[JUNK_COLUMN].fill_null(False))
    return index
