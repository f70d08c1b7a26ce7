"""The paths that millions of samples take, with their thresholds lowered to a few."""

import json
import shutil
import threading

import micro_model  # noqa: F401
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from helpers import ROOT, TINY, python
from life_cycle import add, photos
from run_jobs import stopped_after
from runs import assert_same_weights, train

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.distributed.world import World
from fastnoisy.features.encoder import Encoder
from fastnoisy.features.store import missing_ids, stored_features
from fastnoisy.settings import Settings
from fastnoisy.shards import dataset as dataset_module
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import index_entry
from fastnoisy.storage import arrays, room, text_table
from fastnoisy.training import held_out
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.seen import Divided
from fastnoisy.training.splits import choose_splits
from fastnoisy.training.trainer import Trainer

TWO_RANKS = """
import json, sys
sys.path.insert(0, sys.argv[1])
import micro_model, run_jobs
from fastnoisy.methods import sample_table
from fastnoisy.storage import arrays

sample_table.BUDGET = 0
for name, job in json.loads(sys.argv[2]).items():
    sample_table._FEWEST_KEPT = 1 if job["method"] == "elr" else 8
    sample_table.LARGEST_REPLICATED = arrays.SMALLEST_SHARED = 2**30
    run_jobs.run(job | {"run": job["run"] + "-small"})
    sample_table.LARGEST_REPLICATED = arrays.SMALLEST_SHARED = 0
    run_jobs.run(job | {"stop": 2})
    run_jobs.run(job)
"""


def map_everything(monkeypatch):
    monkeypatch.setattr(arrays, "SMALLEST_SHARED", 0)
    monkeypatch.setattr(arrays, "BLOCK", 16)


def test_mapped_and_dealt_tables_give_two_ranks_the_same_weights_across_a_resume(data, tmp_path):
    (script := tmp_path / "jobs.py").write_text(TWO_RANKS)
    common = TINY | {"data": str(data), "model": "micro_cnn", "epochs": 3, "batch_size": 32}
    jobs = {name: common | {"method": name, "run": str(tmp_path / name)} for name in ("auto", "elr")}
    python(script, ROOT / "tests/support", json.dumps(jobs), ranks=2)
    for name in jobs:
        assert_same_weights(tmp_path / name, tmp_path / f"{name}-small")


def test_label_versions_of_one_mapped_index_stay_apart(data, tmp_path, monkeypatch):
    copy = shutil.copytree(data, tmp_path / "data")
    keys = Dataset(copy).keys([1, 50, 3])
    (tmp_path / "decisions.csv").write_text("path,label\n" + "".join(f"{key},3\n" for key in keys))
    fastnoisy.relabel(copy, tmp_path / "decisions.csv")
    fastnoisy.classes(copy, merge={"0": "1"})
    expected = [Dataset(copy, version).fingerprint() for version in range(3)]
    map_everything(monkeypatch)
    opened = [Dataset(copy, version) for version in range(3)]
    assert [dataset.fingerprint() for dataset in opened] == expected
    assert len(set(expected)) == 3


@pytest.mark.parametrize("place", ["digest", "footer"])
def test_damage_to_a_large_index_is_found_without_hashing_all_of_it(data, tmp_path, monkeypatch, place):
    monkeypatch.setattr(dataset_module, "_LARGEST_CHECKED_WHOLE", 0)
    copy = shutil.copytree(data, tmp_path / "data")
    path = copy / "index.parquet"
    pq.write_table(pq.read_table(path), path, use_dictionary=False, write_page_checksum=True)
    manifest = json.loads((copy / "manifest.json").read_text()) | {"index": index_entry(path.name, path)}
    (copy / "manifest.json").write_text(json.dumps(manifest))
    digest = int(Dataset(copy).digests[30]).to_bytes(8, "little")
    content = bytearray(path.read_bytes())
    content[content.index(digest if place == "digest" else b"parquet-cpp")] ^= 1
    path.write_bytes(content)
    with pytest.raises(FastnoisyError, match=r"damaged: .*index\.parquet"):
        Dataset(copy)


def test_val_by_lottery_is_verified_keeps_groups_whole_and_outlasts_an_append(tmp_path, monkeypatch):
    rows = photos(range(90)) + photos(range(100, 220), verified=True)
    data = add(tmp_path, "first", rows + rows[::4])
    map_everything(monkeypatch)
    monkeypatch.setattr(held_out, "POOL", 80)
    dataset = Dataset(data)
    before = choose_splits(dataset, Settings())
    assert 20 <= len(before.val) <= 35
    assert dataset.came_verified[before.val].all()
    assert not np.isin(dataset.groups[before.val], dataset.groups[before.train]).any()
    assert (choose_splits(dataset, Settings(train_fraction=0.5)).val == before.val).all()

    add(tmp_path, "second", rows[::2] + photos(range(300, 330), verified=True))
    dataset = Dataset(data)
    after = choose_splits(dataset, Settings())
    assert (after.val == before.val).all()
    assert (after.train[: len(before.train)] == before.train).all()
    assert not np.isin(dataset.groups[after.val], dataset.groups[after.train]).any()


def test_mapped_places_of_features_follow_the_store_as_it_fills(data, tmp_path, monkeypatch, pretrained_model):
    monkeypatch.setenv("FASTNOISY_CACHE", str(tmp_path))
    job = Encoder(pretrained_model), World(torch.device("cpu"))
    dataset = Dataset(data)
    ids = np.arange(1, 100, 2)
    expected = stored_features(dataset, ids[:20], *job).read(ids[:20])
    map_everything(monkeypatch)
    held = stored_features(dataset, ids[:20], *job)
    assert missing_ids(dataset, ids, *job).tolist() == ids[20:].tolist()
    assert (stored_features(dataset, ids, *job).read(ids[:20]) == expected).all()
    assert (held.read(ids[:20]) == expected).all()
    assert len(missing_ids(dataset, ids, *job)) == 0


def test_what_is_too_large_is_refused_before_anything_is_written(data, tmp_path, monkeypatch):
    monkeypatch.setattr(room, "available_memory", lambda: 1000)
    with pytest.raises(FastnoisyError, match="--train-fraction on 104 samples needs"):
        train(data, tmp_path / "run", train_fraction=0.5)
    monkeypatch.setattr(text_table, "MAX_ROWS", 100)
    with pytest.raises(FastnoisyError, match="has 104 samples or more, and the limit is 100"):
        train(data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_steps_do_not_wait_for_the_list_of_images_and_the_first_checkpoint_does(data, tmp_path, monkeypatch):
    may_write = threading.Event()
    write = Divided.write
    save = Trainer._save

    def write_late(*arguments):
        assert may_write.wait(60)
        write(*arguments)

    def save_and_let_write(self):
        save(self)
        assert list(tmp_path.glob("run/checkpoint-*")) == []
        may_write.set()

    monkeypatch.setattr(Divided, "write", write_late)
    monkeypatch.setattr(Trainer, "_save", save_and_let_write)
    (tmp_path / "run").mkdir()
    train(data, tmp_path / "run", model="micro_cnn", epochs=1)
    assert pq.read_table(tmp_path / "run/images.parquet")["trained"].to_pylist() == [True] * 70 + [False] * 13


def test_a_run_whose_list_of_images_fails_leaves_no_checkpoint_and_starts_afresh(data, tmp_path, monkeypatch):
    def fail(*_):
        raise FastnoisyError("The disk is full.")

    with monkeypatch.context() as patch, pytest.raises(FastnoisyError, match="disk is full"):
        patch.setattr(Divided, "write", fail)
        train(data, tmp_path / "run", model="micro_cnn", epochs=1)
    assert list(tmp_path.glob("run/*.safetensors")) == []
    train(data, tmp_path / "run", model="micro_cnn", epochs=1)
    assert fastnoisy.eval(tmp_path / "run")["left_out"]["trained"] == 0


def test_targets_in_object_storage_are_resumed_and_pruned(data, tmp_path, s3):
    options = {"method": "auto", "model": "micro_cnn", "epochs": 4}
    train(data, tmp_path / "whole", **options)
    run = RunFolder("s3://bucket/run-with-targets")
    with stopped_after(1):
        train(data, run.path, **options)
    train(data, run.path, **options)
    assert run.attachments() == RunFolder(tmp_path / "whole").attachments()
    assert len(run.attachments()) == 1
