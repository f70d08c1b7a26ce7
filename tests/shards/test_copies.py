"""Copies of an image are one group, and a group is on one side of every division."""

import io
import itertools

import numpy as np
import pyarrow as pa
import pytest
from helpers import write_files
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.methods.expertnet import _hold_out
from fastnoisy.settings import Settings
from fastnoisy.shards import versions
from fastnoisy.shards.copy_search import copy_pairs
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.fingerprints import Miniature, fingerprints_of
from fastnoisy.shards.format import fingerprint_column
from fastnoisy.shards.grouping import components
from fastnoisy.shards.labels import Labels
from fastnoisy.storage.files import read_json_lines
from fastnoisy.training.splits import choose_splits


def photo(seed, size=(96, 72)):
    blobs = np.random.default_rng(seed).integers(30, 226, (6, 6, 3), np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)


def saved(image, kind="JPEG", **options):
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(image.transpose(Image.Transpose.ROTATE_90), exif=exif)


COPIES = [
    lambda image: saved(image, quality=70),
    lambda image: saved(image, quality=40, progressive=True),
    lambda image: saved(image.resize((53, 40))),
    lambda image: saved(image.resize((1201, 903))),
    lambda image: saved(image.resize((64, 64)), "PNG"),
    lambda image: saved(image, "WEBP"),
    turned,
]


def shard(folder, name, samples, **options):
    """Add (bytes, label, true label, split) to the data set in `folder`, under the keys NAME/NUMBER."""
    files = {f"{name}/{number}": sample[0] for number, sample in enumerate(samples)}
    lines = [",".join(map(str, (key, *sample[1:]))) for key, sample in zip(files, samples, strict=True)]
    write_files(folder, files | {f"{name}.csv": "\n".join(["path,label,true_label,split", *lines])})
    fastnoisy.shard(folder / f"{name}.csv", folder / "data", append=(folder / "data").exists(), workers=1, **options)
    return Dataset(folder / "data")


def originals(seeds, split="train", verified=False):
    return [(saved(photo(seed), quality=90), seed % 2, seed % 2 if verified else "", split) for seed in seeds]


def copies(seeds, split="train"):
    return [(COPIES[seed % len(COPIES)](photo(seed)), seed // 2 % 2, "", split) for seed in seeds]


def keys_of(dataset, ids):
    return set(dataset.keys(ids))


@pytest.mark.parametrize("max_side", [None, 16, 80])
@pytest.mark.parametrize("order", ["together", "test first", "train first"])
def test_copies_of_test_images_leave_train(tmp_path, max_side, order):
    test, train = originals(range(14), "test"), copies(range(14)) + originals(range(20, 30))
    first, second = {"together": (test + train, []), "test first": (test, train), "train first": (train, test)}[order]
    dataset = shard(tmp_path, "a", first, max_side=max_side)
    dataset = shard(tmp_path, "b", second, max_side=48) if second else dataset
    assert (len(dataset.split("train")), len(dataset.split("test"))) == (10, 14)
    assert len(dataset) == (38 if order == "train first" else 24)  # otherwise they never enter a shard
    leaks = list(read_json_lines(tmp_path / "data/leaks.jsonl"))
    assert {leak["same_as"] for leak in leaks} == keys_of(dataset, dataset.split("test"))


def test_copies_of_test_images_leave_val(tmp_path):
    dataset = shard(tmp_path, "a", originals(range(4), "test") + copies(range(2, 7), "val") + originals([3, 6, 9]))
    assert [len(dataset.split(name)) for name in ("train", "val", "test")] == [1, 3, 4]
    assert dataset.manifest["duplicates"].items() >= {"left_train": 2, "left_val": 2}.items()


def test_leaks_that_were_kept_stay_through_an_append(tmp_path):
    shard(tmp_path, "a", originals(range(2), "test") + copies(range(2)), keep_leaks=True)
    assert len(shard(tmp_path, "b", originals([5])).split("train")) == 3


def test_blank_images_and_other_colours_are_no_copies(tmp_path):
    blanks = [Image.new("RGB", (33 + level, 40), (level + 200,) * 3) for level in range(20)]
    grey = np.asarray(photo(0).convert("L"))[:, :, None] * 0.5 + 60
    tinted = [Image.fromarray((grey + tint).astype(np.uint8)) for tint in ((30, -15, 0), (-30, 15, 0))]
    images = [*blanks, *tinted, blanks[0]]
    dataset = shard(tmp_path, "a", [(saved(image), n % 2, "", "train") for n, image in enumerate(images)])
    assert len(set(dataset.groups)) == len(images) - 1


def test_a_crowd_of_copies_is_one_group_at_a_linear_cost():
    noise = np.random.default_rng(0).integers(-9, 10, (3000, 16, 16, 3))
    pixels = (np.asarray(photo(0, (16, 16))).clip(9, 246) + noise // 3).astype(np.uint8)
    fingerprints = fingerprint_column(fingerprints_of([Miniature(image, 16, 16) for image in pixels]))
    pairs = copy_pairs(pa.chunked_array([fingerprints]), np.arange(3000))
    assert not components(3000, pairs).any()
    assert len(pairs) <= 16 * 3000


@given(pairs=st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), min_size=1, max_size=25))
def test_components_are_scipys(pairs):
    _, expected = connected_components(coo_array((np.ones(len(pairs)), np.array(pairs).T), (20, 20)))
    assert (np.unique(components(20, np.array(pairs)), return_inverse=True)[1] == expected).all()


@pytest.mark.parametrize(("split", "left_in_train"), [("train", {"a/0", "a/1", "a/2"}), ("test", {"a/2"})])
def test_an_image_between_two_groups_joins_neither_to_the_other(tmp_path, split, left_in_train):
    first, between, second = (saved(Image.blend(photo(0), photo(1), share), "PNG") for share in (0, 0.045, 0.09))
    before = shard(tmp_path, "a", [(first, 0, "", "train"), (second, 1, "", "train"), *originals([7])])
    groups = before.groups
    after = shard(tmp_path, "b", [(between, 0, "", split)])
    assert len(set(groups)) == len(set(after.groups)) == 3
    assert (after.groups[:3] == groups).all()
    assert keys_of(after, after.split("train")) == left_in_train


@pytest.mark.parametrize("verified", [False, True])
def test_sides_go_by_group_and_outlast_reviews_and_appends(tmp_path, verified):
    settings, samples = Settings(train_fraction=0.6), originals(range(60), verified=verified)
    samples = samples * 2 + [(saved(photo(n), quality=60), *samples[n][1:]) for n in range(60)]
    dataset = shard(tmp_path, "a", samples)
    first = choose_splits(dataset, settings)
    assert (len(first.val), len(first.train), len(set(dataset.groups))) == (18, 96, 60)
    sides = [set(dataset.groups[ids]) for ids in (first.train, first.val)]
    assert [len(groups) for groups in sides] == [32, 6]
    assert not sides[0] & sides[1]

    reordered = shard(tmp_path / "other", "b", samples[::-1], seed=5)
    assert set(reordered.groups[choose_splits(reordered, settings).val]) == sides[1]

    reviewed = np.arange(0, 180, 2)
    versions.add_version(dataset, reviewed, np.where(reviewed % 10 == 0, -1, 1), {})
    dataset = shard(tmp_path, "c", originals(range(70, 90)) + originals(range(60)) + originals([0, 1], "test"))
    later, present = choose_splits(dataset, settings), dataset.split("train")
    assert later.val.tolist() == np.intersect1d(first.val, present).tolist()
    assert later.train[later.train < 180].tolist() == np.intersect1d(first.train, present).tolist()
    assert not sides[1] & set(dataset.groups[later.train])


def test_random_labels_on_copies_score_no_better_than_chance(tmp_path):
    labels = np.random.default_rng(0).integers(2, size=200)
    dataset = shard(tmp_path, "a", [(saved(photo(n, (16, 16))), labels[n], "", "train") for n in range(200)] * 3)
    splits, pixels = choose_splits(dataset, Settings()), dataset.image_fingerprints().astype(float)
    nearest = np.linalg.norm(pixels[splits.val, None] - pixels[splits.train], axis=2).argmin(1)  # a perfect memoriser
    assert (dataset.labels.given[splits.train[nearest]] == dataset.labels.given[splits.val]).mean() < 0.8


def test_val_grows_from_the_new_images_of_a_large_append(tmp_path):
    first = choose_splits(shard(tmp_path, "a", originals(range(20))), Settings())
    later = choose_splits(shard(tmp_path, "b", originals(range(20, 100))), Settings())
    assert (len(later.val), later.val[later.val < 20].tolist()) == (10, first.val.tolist())


def test_a_placeholder_never_fills_val_and_one_image_is_too_few(tmp_path):
    dataset = shard(tmp_path, "a", originals(range(1, 11)) + originals([0]) * 40)
    for seed in range(20):
        val = choose_splits(dataset, Settings(seed=seed)).val
        assert len(set(dataset.groups[val])) == len(val) == 5
    with pytest.raises(FastnoisyError, match="too few different training images"):
        choose_splits(shard(tmp_path / "one", "a", [(saved(photo(0)), n, "", "train") for n in range(5)]), Settings())


def test_expertnet_holds_out_whole_groups_whatever_is_reviewed():
    groups, truth = np.arange(3000) // 3, np.arange(3000) % 4
    results = []
    for reviewed in (np.zeros(3000, bool), np.arange(3000) >= 2400):
        verified = np.where((np.arange(3000) < 1500) | reviewed, truth, -1)
        labels = Labels(truth, verified, reviewed, read_groups=lambda: groups, holds_out_by_id=False)
        results.append(_hold_out(labels, 0.2, 2000, 0))
    ids, is_judge = results[0]
    assert ids.tolist() == results[1][0].tolist()
    assert len(ids) == pytest.approx(300, abs=60)
    parts = groups[ids[is_judge]], groups[ids[~is_judge]], np.delete(groups, ids)
    assert not any(np.isin(first, second).any() for first, second in itertools.combinations(parts, 2))
