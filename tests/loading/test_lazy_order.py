"""The orders that are worked out a part at a time are those that released runs began with."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plans import plans_of

from fastnoisy import randomness
from fastnoisy.loading import order
from fastnoisy.loading.batches import Stream
from fastnoisy.loading.lanes import LANES, WINDOW
from fastnoisy.randomness import Shuffled, hash_ids, ids_of_hashes, shuffled


class Images(SimpleNamespace):
    def __len__(self):
        return len(self.width)


def whole_lane_order(shard_of, ids, width, lap, seed, *key):
    """The definition, with all of a lap in memory."""
    count = len(ids)
    ids = np.sort(ids)
    ids = ids[np.argsort(hash_ids(shard_of[ids], seed, "lanes"), kind="stable")]
    lanes = (lap * count + np.arange(count)) % width * min(LANES, width) // width
    result = np.empty(count, np.int64)
    for lane, own in enumerate(np.split(ids, np.bincount(lanes).cumsum()[:-1])):
        shards = shuffled(np.unique(shard_of[own]), seed, *key, "shards", lap)
        windows = [own[np.isin(shard_of[own], shards[n : n + WINDOW])] for n in range(0, len(shards), WINDOW)]
        result[lanes == lane] = [n for window in windows for n in shuffled(window, seed, *key, "order", lap)]
    return result


@given(ids=st.lists(st.integers(0, 2**63 - 1), min_size=1, max_size=80), seed=st.integers(0, 99))
def test_a_shuffle_in_parts_is_the_whole_shuffle_at_any_places(ids, seed):
    ids = np.array(ids)
    assert (ids_of_hashes(hash_ids(ids, seed), seed) == ids).all()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(randomness, "SMALLEST_PART", 4)
        lazy = Shuffled(ids, seed)
    for places in np.random.default_rng(seed).integers(len(ids), size=(3, 10)):
        assert (lazy.take(places) == shuffled(ids, seed)[places]).all()


@pytest.mark.parametrize("kind", ["global", "shards"])
@given(
    sizes=st.lists(st.integers(1, 30), min_size=1, max_size=40),
    width=st.sampled_from([2, 3, 7, 70]),
    laps=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_an_epochs_batches_follow_the_whole_order(kind, sizes, width, laps, seed):
    shard_of = np.repeat(np.arange(len(sizes)), sizes)
    sides = np.full(len(shard_of), 8)
    images = Images(width=sides, height=sides, shard_starts=np.cumsum([0, *sizes]), is_remote=False)
    images.expect = lambda *_: None
    ids = np.random.default_rng(seed).permutation(len(shard_of))[: len(shard_of) * 2 // 3 + 1]
    main = Stream(np.tile(ids, laps), width)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "_DRAWN_AHEAD", 50)
        plans = plans_of(images, [main, Stream(ids, width, draws=laps * len(ids))], epoch=2, order=kind, seed=seed)
    drawn = np.concatenate([plan.ids[width:][plan.weights[width:] > 0] for plan in plans])
    if kind == "shards":
        expected = [whole_lane_order(shard_of, ids, width, lap, seed, 2, 1) for lap in range(laps)]
    else:
        expected = [shuffled(ids, seed, 2, 1, "order", lap) for lap in range(laps)]
    assert drawn.tolist() == np.concatenate(expected).tolist()
