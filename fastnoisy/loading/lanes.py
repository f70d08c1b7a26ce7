"""The sample order for data in object storage, under which a node reads about its own share of the shards.

The shards are laid end to end and cut into a fixed number of lanes. Each lane fills the same columns of every global
batch, and a rank takes neighbouring columns, so it reads neighbouring lanes however many ranks there are. A shard stays
in its lane for the whole run, and so in one node's cache. Each epoch takes a lane's shards in a new order, and shuffles
the samples of a few at a time.
"""

import numpy as np

from fastnoisy.loading.batches import Stream
from fastnoisy.randomness import hash_ids, shuffled

LANES = 64
WINDOW = 2
"""The shards of a lane that are read together."""


def lane_order(shard_of: np.ndarray, stream: Stream, laps: int, seed: int, *key: int) -> np.ndarray:
    """Return `laps` visits of each of the stream's ids, a lap after another, in the order of the global batches."""
    count = len(stream.ids)
    width = stream.batch_size
    shards = np.arange(int(shard_of.max()) + 1)
    turn_of = np.argsort(np.argsort(hash_ids(shards, seed, "lanes"))).astype(shard_of.dtype)
    ids = np.sort(stream.ids)
    ids = ids[np.argsort(turn_of[shard_of[ids]], kind="stable")]
    lane_of_column = (np.arange(width) * min(LANES, width) // width).astype(np.uint8)
    order = np.empty(laps * count, ids.dtype)
    for lap in range(laps):
        lanes = np.resize(np.roll(lane_of_column, -(lap * count % width)), count)
        places = lap * count + np.argsort(lanes, kind="stable")
        ends = np.cumsum(np.bincount(lanes))[:-1]
        turns = hash_ids(shards, seed, *key, "shards", lap)
        for own, own_places in zip(np.split(ids, ends), np.split(places, ends), strict=True):
            starts = np.flatnonzero(np.diff(shard_of[own].astype(np.int64), prepend=-1))
            runs = np.split(own, starts[1:])
            mixed = np.argsort(turns[shard_of[own[starts]]])
            done = 0
            for first in range(0, len(mixed), WINDOW):
                window = np.concatenate([runs[run] for run in mixed[first : first + WINDOW]])
                order[own_places[done : (done := done + len(window))]] = shuffled(window, seed, *key, "order", lap)
    return order
