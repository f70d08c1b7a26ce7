"""--group-column, --val-fraction and --test-fraction: stratified, near their sizes, and no group on two sides."""

import io
from collections import defaultdict

import numpy as np
import pytest
from helpers import write_files
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.settings import Settings
from fastnoisy.shards import catalogue
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import SPLITS
from fastnoisy.shards.oracle import oracle_labels
from fastnoisy.shards.packing import Packer
from fastnoisy.shards.sides import draw_balanced
from fastnoisy.storage.files import read_json_lines
from fastnoisy.training.splits import choose_splits

BY_SENDER = {"group_column": "sender", "val_fraction": 0.1, "test_fraction": 0.2, "workers": 1}


def photo(seed, quality=90):
    blobs = np.random.default_rng(seed).integers(30, 226, (6, 6, 3), np.uint8)
    Image.fromarray(blobs).resize((40, 32), Image.Resampling.BICUBIC).save(out := io.BytesIO(), "JPEG", quality=quality)
    return out.getvalue()


def table(folder, name, rows, header="label,sender"):
    """Write rows of (image, cells...) under the keys NAME/NUMBER."""
    files = {f"{name}/{number:03d}.jpg": row[0] for number, row in enumerate(rows)}
    lines = [",".join(map(str, (key, *row[1:]))) for key, row in zip(files, rows, strict=True)]
    return write_files(folder, files | {f"{name}.csv": "\n".join([f"path,{header}", *lines])}) / f"{name}.csv"


def senders(count, seed=0):
    """One sender has a tenth of the photos, and the others ever fewer."""
    weights = 1 / (np.arange(count // 4) + 3)
    drawn = np.random.default_rng(seed).choice(len(weights), count, p=weights / weights.sum())
    return np.where(np.arange(count) < count // 10, len(weights), drawn)


def sides_by_key(data):
    dataset = Dataset(data)
    return {key: split for split in SPLITS for key in dataset.keys(dataset.split(split))}


def assert_no_group_on_two_sides(data):
    dataset = Dataset(data)
    for groups in (dataset.source_column("sender").to_pylist(), dataset.copies, dataset.groups):
        sides = defaultdict(set)
        for split in SPLITS:
            for sample in dataset.split(split):
                sides[groups[sample]].add(split)
        assert all(len(found) == 1 for group, found in sides.items() if group is not None)


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    rows = [(photo(n), n % 4, f"s{sender}") for n, sender in enumerate(senders(280))]
    rows += [(photo(n, 60), n % 4, f"copier{n}") for n in range(100, 110)]
    rows += [(photo(n), n % 4, "") for n in range(300, 309)] + [(photo(310), "rare", "")]
    return table(tmp_path_factory.mktemp("crowd"), "first", rows)


def test_splits_are_stratified_and_by_group_also_after_appends(crowd, tmp_path):
    data = tmp_path / "data"
    report = fastnoisy.shard(crowd, data, **BY_SENDER)
    assert sum(split["samples"] for split in report["splits"].values()) == 300
    assert report["class_counts"]["val"] == pytest.approx([7.5] * 4 + [0], abs=1.5)
    assert report["class_counts"]["test"] == pytest.approx([15] * 4 + [0], abs=1.5)
    assert report["class_counts"]["train"][-1] == 1
    assert_no_group_on_two_sides(data)
    first = Dataset(data)
    for split in SPLITS:
        assert {first.manifest["shards"][n]["name"].split("-")[0] for n in first.shard[first.split(split)]} == {split}
    assert not list(data.glob("*survey*"))
    before = sides_by_key(data)
    assert fastnoisy.shard(crowd, data, append=True) == report

    names = first.source_column("sender").to_pylist()
    in_train, in_test = (next(n for n in first.split(split) if names[n]) for split in ("train", "test"))
    rows = [
        (photo(1000), 0, names[in_test]),
        (photo(1001), 0, names[in_train]),
        (first.read(in_test).tobytes(), 0, names[in_train]),
        (first.read(in_train).tobytes(), 0, names[in_test]),
        *((photo(n), n % 4, f"new{n // 2}") for n in range(1002, 1102)),
    ]
    grown = fastnoisy.shard(table(tmp_path, "second", rows), data, append=True)
    after = sides_by_key(data)
    assert after.items() >= before.items()
    assert [after.get(f"second/00{n}.jpg") for n in range(4)] == ["test", "train", None, None]
    assert [grown["splits"][split]["samples"] for split in ("val", "test")] == pytest.approx([40, 80], abs=3)
    assert (Dataset(data).groups[:300] == first.groups).all()
    assert_no_group_on_two_sides(data)
    with pytest.raises(FastnoisyError, match="column 'sender'"):
        fastnoisy.shard(table(tmp_path, "third", [(photo(2000), 0)], "label"), data, append=True)
    with pytest.raises(FastnoisyError, match="changes no group"):
        fastnoisy.shard(crowd, data, append=True, group_column="label")


def test_a_run_holds_out_and_subsamples_whole_senders(crowd, tmp_path):
    fastnoisy.shard(crowd, tmp_path, group_column="Sender", workers=1)
    dataset = Dataset(tmp_path)
    names = np.array(dataset.source_column("sender").fill_null("").to_pylist())
    splits = choose_splits(dataset, Settings(train_fraction=0.5))
    assert (len(splits.val), len(splits.train)) == pytest.approx((30, 135), abs=3)
    assert set(names[splits.train]) & set(names[splits.val]) <= {""}
    assert len(set(dataset.copies)) == 290 > len(set(dataset.groups))


def test_copies_stay_together_and_only_labelled_samples_are_drawn(tmp_path):
    rows = [(photo(n // 2, 90 - 30 * (n % 2)), n // 2 % 2, n // 2 % 2) for n in range(40)]
    rows += [(photo(n), "", n % 2) for n in range(50, 60)]
    source = table(tmp_path, "pairs", rows, "label,truth")
    report = fastnoisy.shard(source, tmp_path / "data", test_fraction=0.2, oracle_column="truth")
    assert report["splits"]["test"] == {"samples": 8, "given": 8, "verified": 8, "both": 8, "unlabelled": 0}
    assert report["splits"]["train"] == {"samples": 42, "given": 32, "verified": 0, "both": 0, "unlabelled": 10}
    dataset = Dataset(tmp_path / "data")
    assert len(set(dataset.copies[dataset.split("test")])) == 4
    assert (oracle_labels(dataset)[dataset.split("train")] >= 0).all()


def test_a_group_that_the_source_puts_on_two_sides_leaves_train(tmp_path):
    rows = [(photo(n), n % 2, "ann" if n in (0, 9) else "", "test" if n > 7 else "train") for n in range(10)]
    source = table(tmp_path, "own", rows, "label,sender,split")
    assert fastnoisy.shard(source, tmp_path / "data", group_column="sender")["splits"]["train"]["samples"] == 7
    leak = {"path": "own/000.jpg", "same_group_as": "own/009.jpg", "left": "train"}
    assert list(read_json_lines(tmp_path / "data/leaks.jsonl")) == [leak]

    source.write_text(source.read_text().replace(",,", ",ann,"))
    with pytest.raises(FastnoisyError, match="8 of the source's 8 training images"):
        fastnoisy.shard(source, tmp_path / "refused", group_column="sender")
    kept = fastnoisy.shard(source, tmp_path / "kept", group_column="sender", keep_leaks=True)
    assert kept["splits"]["train"]["samples"] == 8


def test_groups_that_cannot_give_the_fraction_are_refused_and_the_folder_can_be_used_again(tmp_path):
    source = table(tmp_path, "few", [(photo(n), n % 2, f"s{n // 10}") for n in range(20)])
    with pytest.raises(FastnoisyError, match="asks for 2 of 20 labelled samples, and whole groups give 0"):
        fastnoisy.shard(source, tmp_path / "data", group_column="sender", test_fraction=0.1)
    report = fastnoisy.shard(source, tmp_path / "data", group_column="sender", test_fraction=0.5)
    assert report["class_counts"] == {"train": [5, 5], "test": [5, 5]}


def test_a_survey_changes_nothing_of_what_is_stored(tmp_path):
    rows = [(photo(n), n % 2, n) for n in range(4)]
    for number, (kind, size) in enumerate([("PNG", (20, 16)), ("WEBP", (20, 16)), ("JPEG", (90, 70))]):
        Image.open(io.BytesIO(photo(10 + number))).resize(size).save(out := io.BytesIO(), kind)
        rows.append((out.getvalue(), 0, ""))
    source = table(tmp_path, "mixed", [*rows, (b"no image", 0, "")])
    fastnoisy.shard(source, tmp_path / "plain", max_side=64)
    fastnoisy.shard(source, tmp_path / "surveyed", max_side=64, val_fraction=0)
    plain, surveyed = (Dataset(tmp_path / name).manifest for name in ("plain", "surveyed"))
    assert (surveyed["index"], surveyed["shards"], surveyed["quarantined"]) == (plain["index"], plain["shards"], 1)


def test_a_restart_reads_no_image_again(tmp_path, monkeypatch):
    source = table(tmp_path, "some", [(photo(n), n % 2, n // 2) for n in range(20)])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(catalogue, "write_json", lambda *_: 1 / 0)
        fastnoisy.shard(source, tmp_path / "data", **BY_SENDER)
    fastnoisy.shard(source, tmp_path / "whole", **BY_SENDER)
    monkeypatch.setattr(Packer, "read_new", lambda *_: 1 / 0)
    fastnoisy.shard(source, tmp_path / "data", **BY_SENDER)
    assert (tmp_path / "data/manifest.json").read_text() == (tmp_path / "whole/manifest.json").read_text()


@given(seed=st.integers(0, 1000), share=st.sampled_from([0.1, 0.2, 0.5]))
def test_a_balanced_draw_has_its_share_of_each_class_in_any_order(seed, share):
    rng = np.random.default_rng(seed)
    groups = senders(600, seed)
    classes = np.where(rng.random(600) < 0.5, groups % 5, rng.integers(5, size=600))  # each sender has a favourite
    is_eligible = groups % 7 != 0
    drawn = draw_balanced(groups, classes, share * 600, is_eligible, seed)
    is_drawn = np.isin(groups, drawn)
    assert is_eligible[is_drawn].all()
    assert np.bincount(classes[is_drawn], minlength=5) == pytest.approx(share * np.bincount(classes), rel=0.1, abs=2)
    order = rng.permutation(600)
    assert (draw_balanced(groups[order], classes[order], share * 600, is_eligible[order], seed) == drawn).all()


def test_a_balanced_draw_reaches_its_size_where_each_group_is_one_class():
    groups = np.arange(5000) // 100
    drawn = draw_balanced(groups, groups // 5, 400, np.ones(5000, bool), 0)
    assert len(drawn) == len(set(drawn // 5)) == 4


def test_a_balanced_draw_holds_among_more_groups_than_it_searches():
    rng = np.random.default_rng(0)
    groups = senders(100_000)
    classes = np.where(groups == groups[0], 0, rng.integers(100, size=len(groups)))  # the big sender has one class
    is_drawn = np.isin(groups, draw_balanced(groups, classes, 10_000, np.ones(len(groups), bool), 0))
    assert is_drawn.sum() == pytest.approx(10_000, rel=0.05)
    assert np.bincount(classes[is_drawn])[1:] == pytest.approx(np.bincount(classes)[1:] / 10, rel=0.3)
