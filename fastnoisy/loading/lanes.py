"""The sample order for data in object storage, under which a node reads about its own share of the shards.

The shards are laid end to end and cut into a fixed number of lanes. Each lane fills the same columns of every global
batch, and a rank takes neighbouring columns, so it reads neighbouring lanes however many ranks there are. A shard stays
in its lane for the whole run, and so in one node's cache. Each epoch takes a lane's shards in a new order, and shuffles
the samples of a few at a time. Only those few are ever in memory.
"""

import numpy as np

from fastnoisy.loading.batches import Stream
from fastnoisy.randomness import hash_ids, shuffled
from fastnoisy.storage.arrays import blocks, by_value

LANES = 64
WINDOW = 2
"""The shards of a lane that are read together."""


class Layout:
    """A stream's ids, with their shards laid end to end in the run's order. Shards with none of them are left out."""

    def __init__(self, shard_starts: np.ndarray, stream: Stream, seed: int) -> None:
        """`shard_starts` has each shard's first id, and then the number of ids."""
        self.ids = stream.ids if _is_sorted(stream.ids) else np.sort(stream.ids)
        bounds = np.searchsorted(self.ids, shard_starts)
        self.shards = shuffled(np.flatnonzero(np.diff(bounds)), seed, "lanes")
        self.firsts = bounds[self.shards]
        """Where each shard's ids begin in `ids`."""
        self.starts = np.concatenate([[0], np.diff(bounds)[self.shards].cumsum()])
        """Where each shard begins in the layout, and then the layout's length."""
        self.width = stream.batch_size
        self.lane_of_column = np.arange(self.width) * min(LANES, self.width) // self.width
        self.lane_widths = np.bincount(self.lane_of_column)
        self.first_columns = self.lane_widths.cumsum() - self.lane_widths

    def drawn_before(self, draws: int | np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """Return how many of the epoch's first `draws` samples come from each of these lanes."""
        batches, column = np.divmod(draws, self.width)
        widths = self.lane_widths[lanes]
        return batches * widths + np.clip(column - self.first_columns[lanes], 0, widths)


class LaneOrder:
    """One lap of an epoch, which visits each of the stream's ids once."""

    def __init__(self, layout: Layout, lap: int, *key: int) -> None:
        self._layout = layout
        self._lap = lap
        self._key = key
        lanes = np.arange(len(layout.lane_widths))
        self._earlier_draws = lap * len(layout.ids)
        self._earlier = layout.drawn_before(self._earlier_draws, lanes)
        sizes = layout.drawn_before(self._earlier_draws + len(layout.ids), lanes) - self._earlier
        self._starts = np.concatenate([[0], sizes.cumsum()])
        self._lanes: dict[int, _Lane] = {}

    def take(self, places: np.ndarray) -> np.ndarray:
        """Return the ids at these places of the lap."""
        layout = self._layout
        draws = self._earlier_draws + places
        lanes = layout.lane_of_column[draws % layout.width]
        in_lane = layout.drawn_before(draws, lanes) - self._earlier[lanes]
        ids = np.empty(len(places), np.int64)
        for lane, own in by_value(lanes):
            if lane not in self._lanes:
                self._lanes[lane] = _Lane(layout, self._starts[lane], self._starts[lane + 1], self._lap, self._key)
            ids[own] = self._lanes[lane].take(in_lane[own])
        return ids


class _Lane:
    """The layout from `start` to `end`, as one lap reads it. Its first and last shard may be parts of shards."""

    def __init__(self, layout: Layout, start: int, end: int, lap: int, key: tuple[int, ...]) -> None:
        first = np.searchsorted(layout.starts, start, side="right") - 1
        own = np.arange(first, np.searchsorted(layout.starts, end))
        own = own[np.argsort(hash_ids(layout.shards[own], *key, "shards", lap))]
        starts = layout.starts[own].clip(min=start)
        sizes = layout.starts[own + 1].clip(max=end) - starts
        firsts = layout.firsts[own] + starts - layout.starts[own]
        self._shards = [layout.ids[first : first + size] for first, size in zip(firsts, sizes, strict=True)]
        self._window_starts = (sizes.cumsum() - sizes)[::WINDOW]
        self._key: tuple[int | str, ...] = (*key, "order", lap)
        self._number = -1
        self._window = np.empty(0, np.int64)

    def take(self, places: np.ndarray) -> np.ndarray:
        ids = np.empty(len(places), np.int64)
        for number, own in by_value(np.searchsorted(self._window_starts, places, side="right") - 1):
            if number != self._number:
                shards = self._shards[number * WINDOW : (number + 1) * WINDOW]
                self._window = shuffled(np.concatenate(shards), *self._key)
                self._number = number
            ids[own] = self._window[places[own] - self._window_starts[number]]
        return ids


def _is_sorted(ids: np.ndarray) -> bool:
    return all((ids[:-1][rows] <= ids[1:][rows]).all() for rows in blocks(len(ids) - 1))
