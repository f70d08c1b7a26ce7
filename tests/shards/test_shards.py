import json
import shutil
import unicodedata

import numpy as np
import pytest
import webdataset
from helpers import jpeg, noisy_rows, picture, python, write_files, write_table, write_tar
from hypothesis import given
from hypothesis import strategies as st

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.randomness import stratified
from fastnoisy.shards import catalogue
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import FORMAT_VERSION
from fastnoisy.storage.files import read_json_lines
from fastnoisy.storage.locks import exclusive


@pytest.fixture
def source(data):
    return data.parent / "source/labels.csv"


def test_index_leads_to_the_source_bytes_and_labels(data, source):
    dataset, rows = Dataset(data), noisy_rows()
    assert len(dataset) == len(rows)
    for sample, key in enumerate(dataset.keys()):
        _, given, verified, split = rows[int(key[:4])]
        assert dataset.read(sample).tobytes() == (source.parent / key).read_bytes()
        assert [dataset.labels.given[sample], dataset.labels.verified[sample]] == [
            -1 if x == "" else x for x in (given, verified)
        ]
        assert sample in dataset.split(split)


def test_inspect(data):
    report = fastnoisy.inspect(data, verify=True)
    assert (report["classes"], report["quarantined"]) == (["0", "1", "2", "3"], 0)
    assert report["splits"]["train"] == {"samples": 70, "given": 61, "verified": 35, "both": 26}
    assert report["class_counts"]["test"] == [6, 5, 5, 5]
    pairs = [(given, verified) for _, given, verified, _ in noisy_rows() if "" not in (given, verified)]
    assert report["noise"]["rate"] == sum(given != verified for given, verified in pairs) / len(pairs)


def test_webdataset_and_dali_read_the_tars(data):
    from nvidia.dali import Pipeline, fn

    dataset, paths = Dataset(data), sorted(map(str, data.glob("train-*.tar")))
    expected = [dataset.read(sample).tobytes() for sample in dataset.split("train")]
    samples = list(webdataset.WebDataset(paths, shardshuffle=False))
    assert [sample.get("jpg") or sample["png"] for sample in samples] == expected
    with Pipeline(batch_size=70, num_threads=1, device_id=None) as pipeline:
        pipeline.set_outputs(
            *fn.readers.webdataset(paths=paths, ext=["jpg;png", "cls"], missing_component_behavior="error")
        )
    images, labels = pipeline.run()
    assert [images.at(row).tobytes() for row in range(70)] == expected
    assert [labels.at(row).tobytes() for row in range(70)] == [sample["cls"] for sample in samples]


def test_same_bytes_with_any_number_of_workers(data, source, tmp_path):
    fastnoisy.shard(source, tmp_path, samples_per_shard=40, workers=1)
    assert (tmp_path / "manifest.json").read_text() == (data / "manifest.json").read_text()


def test_quarantine(tmp_path):
    source = write_table(tmp_path / "source", [(n % 2, n % 2, "", "train") for n in range(4)])
    (source.parent / "0001.jpg").write_text("<html>")
    (source.parent / "0002.jpg").unlink()
    report = fastnoisy.shard(source, tmp_path / "data", samples_per_shard=1)
    assert (report["quarantined"], report["shards"], report["splits"]["train"]["samples"]) == (2, 2, 2)
    listed = [json.loads(line) for line in (tmp_path / "data/quarantine.jsonl").read_text().splitlines()]
    assert listed == report["quarantine_examples"]
    assert [entry["path"] for entry in listed] == ["0001.jpg", "0002.jpg"]
    for image in source.parent.glob("000*"):
        image.unlink()
    with pytest.raises(FastnoisyError, match=r"no usable image(.|\n)*4 x the file is missing"):
        fastnoisy.shard(source, tmp_path / "empty")


@given(labels=st.lists(st.integers(0, 4), min_size=1, max_size=60), share=st.floats(0, 1))
def test_stratified_keeps_each_share(labels, share):
    labels, count = np.array(labels), round(share * len(labels))
    chosen = stratified(np.arange(len(labels)), labels, count, "key")
    assert len(set(chosen)) == count
    wanted = np.bincount(labels, minlength=5) * count / len(labels)
    assert np.abs(np.bincount(labels[chosen], minlength=5) - wanted).max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "symmetric:40"}, "rate from 0 to 1"),
        ({"noise": "symetric:0.4"}, "Did you mean 'symmetric'"),
        ({"verified_fraction": 0.1}, "Add --noise"),
        ({"samples_per_shard": 0}, "samples_per_shard cannot be 0"),
    ],
)
def test_bad_options_write_nothing(source, tmp_path, options, message):
    with pytest.raises(FastnoisyError, match=message):
        fastnoisy.shard(source, tmp_path / "data", **options)
    assert not (tmp_path / "data").exists()


def test_nothing_is_overwritten(data, source, tmp_path):
    with pytest.raises(FastnoisyError, match="already holds a data set"):
        fastnoisy.shard(source, data)
    with exclusive(tmp_path), pytest.raises(FastnoisyError, match="Another job"):
        fastnoisy.shard(source, tmp_path)
    (tmp_path / "train-000000.tar").write_text("someone else's")
    with pytest.raises(FastnoisyError, match="not empty"):
        fastnoisy.shard(source, tmp_path)


def test_interrupted_sharding_is_no_data_set_and_can_be_repeated(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(catalogue, "write_json", lambda *_: 1 / 0)
        fastnoisy.shard(source, tmp_path, samples_per_shard=10)
    with pytest.raises(FastnoisyError, match="did not finish"):
        fastnoisy.inspect(tmp_path)
    assert fastnoisy.shard(source, tmp_path)["shards"] == len(list(tmp_path.glob("*.tar"))) == 4


def test_damage_is_named(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    content = bytearray((copy / "val-000000.tar").read_bytes())
    content[2000] ^= 1
    (copy / "val-000000.tar").write_bytes(content)
    with pytest.raises(FastnoisyError, match=r"val-000000\.tar does not match"):
        fastnoisy.inspect(copy, verify=True)
    (copy / "val-000000.tar").write_bytes(content[:-1])
    with pytest.raises(FastnoisyError, match=r"val-000000\.tar has"):
        fastnoisy.inspect(copy)
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(FastnoisyError, match="Upgrade"):
        fastnoisy.inspect(copy)


def test_one_class_is_refused(tmp_path):
    with pytest.raises(FastnoisyError, match="needs 2 to"):
        fastnoisy.shard(write_table(tmp_path / "source", [(0, 0, "", "train")]), tmp_path / "data")


def test_awkward_names_and_paths_that_leave_the_source(tmp_path):
    names = ["a.b.c.jpg", "x, y.jpg", "é" * 75 + "n" * 71 + ".jpg", "../outside.jpg", "caf\u00e9.jpg"]
    (tmp_path / "source").mkdir()
    for number, name in enumerate(names):
        picture(number).save(tmp_path / "source" / unicodedata.normalize("NFD" if "caf" in name else "NFC", name))
    lines = [f'"{name}",{number % 2}' for number, name in enumerate([*names, "../../nowhere/x.jpg", "nul\0.jpg"])]
    (tmp_path / "source/labels.csv").write_text("\n".join(["path,label", *lines, lines[0]]))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert fastnoisy.shard(tmp_path / "source/labels.csv", tmp_path / "data")["quarantined"] == 2
    assert sorted(Dataset(tmp_path / "data").keys()) == sorted(names)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if "data" not in path.parts} == before


def test_duplicates_are_reported_and_leaks_leave_train(tmp_path):
    rows = [(n % 2, n % 2, "", "train" if n < 8 else "test") for n in range(10)]
    source = write_table(tmp_path / "source", rows)
    for original, copy in ((1, 3), (2, 7), (9, 6)):
        shutil.copy(source.parent / f"{original:04d}.jpg", source.parent / f"{copy:04d}.jpg")
    report = fastnoisy.shard(source, tmp_path / "data")
    assert report["duplicates"] == {"groups": 2, "samples": 4, "conflicting": 1, "left_train": 1, "left_val": 0}
    groups = {
        frozenset(sample["path"] for sample in group["samples"]): group["conflicting"]
        for group in read_json_lines(tmp_path / "data/duplicates.jsonl")
    }
    assert groups == {frozenset({"0001.jpg", "0003.jpg"}): False, frozenset({"0002.jpg", "0007.jpg"}): True}
    assert list(read_json_lines(tmp_path / "data/leaks.jsonl")) == [
        {"path": "0006.jpg", "same_as": "0009.jpg", "left": "train"}
    ]
    assert (source.parent / "0009.jpg").read_bytes() not in (tmp_path / "data/train-000000.tar").read_bytes()
    assert fastnoisy.shard(source, tmp_path / "kept", keep_leaks=True)["splits"]["train"]["samples"] == 8


def test_append_keeps_ids_and_class_numbers(data, source, tmp_path):
    copy, old = shutil.copytree(data, tmp_path / "data"), Dataset(data)
    new = write_table(tmp_path / "new", [(5, "+1", "", "train"), (6, 2, "", "train"), (7, 2, 2, "test")])
    shutil.copy(source.parent / "0001.jpg", new.parent / "0002.jpg")
    assert fastnoisy.shard(new, copy, append=True)["quarantined"] == 3  # the paths are taken
    report = fastnoisy.shard(new, copy, append=True, key_prefix="new/")
    assert (report["classes"], report["duplicates"]["left_train"]) == ([*old.classes, "+1"], 1)
    for again in ({"source": source}, {"source": new, "key_prefix": "new/"}):
        assert fastnoisy.shard(data=copy, append=True, **again) == report
    grown = Dataset(copy)
    assert grown.keys()[: len(old)] == old.keys()
    assert (grown.labels.given[: len(old)] == old.labels.given).all()
    assert grown.labels.given[grown.keys().index("new/0000.png")] == 4
    assert grown.read(len(old) + 2).tobytes() == (new.parent / "0002.jpg").read_bytes()
    assert old.keys().index("0001.jpg") not in grown.split("train")
    assert fastnoisy.inspect(copy, verify=True)["splits"]["train"]["samples"] == 70 - 1 + 2


@pytest.mark.parametrize("writes", [0, 1])
def test_an_interrupted_append_leaves_a_whole_data_set(data, tmp_path, monkeypatch, writes):
    copy, new = shutil.copytree(data, tmp_path / "data"), write_table(tmp_path / "new", [(5, 1, "", "train")])
    allowed, write = iter(range(writes)), catalogue.write_json
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(catalogue, "write_json", lambda *values: (next(allowed), write(*values)))
        fastnoisy.shard(new, copy, append=True, key_prefix="new/")
    assert fastnoisy.inspect(copy, verify=True)["splits"]["train"]["samples"] == 70 + writes
    assert fastnoisy.shard(new, copy, append=True, key_prefix="new/")["splits"]["train"]["samples"] == 71
    assert Dataset(copy).manifest["index"]["name"] == "index.parquet"


def test_sharding_goes_on_after_sigkill(source, tmp_path):
    source = shutil.copytree(source.parent, tmp_path / "source") / "labels.csv"
    script = f"""
import os, time, fastnoisy
from fastnoisy.shards.packing import Packer
pack, parent = Packer.__call__, os.getpid()
kill = lambda: (time.sleep(1), os.kill(parent, 9))
Packer.__call__ = lambda self, task: kill() if task.name == "train-000009.tar" else pack(self, task)
fastnoisy.shard({str(source)!r}, {str(tmp_path / "data")!r}, samples_per_shard=5, workers=2)"""
    assert python("-c", script, check=False).returncode == -9
    with pytest.raises(FastnoisyError, match="did not finish"):
        fastnoisy.inspect(tmp_path / "data")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "data").glob("train-00000[0-5].tar")}
    picture(7).save(source.parent / "0001.jpg")  # the shard that has it must be packed again
    for name in ("data", "whole"):
        fastnoisy.shard(source, tmp_path / name, samples_per_shard=5)
    assert sum(path.stat().st_mtime_ns == time for path, time in before.items()) >= 5
    assert (tmp_path / "data/manifest.json").read_text() == (tmp_path / "whole/manifest.json").read_text()
    assert [path.name for path in (tmp_path / "data").glob(".*.*")] == [".fastnoisy-shard.json"]


def test_ranks_share_the_work(data, source, tmp_path):
    python("-m", "fastnoisy", "shard", source, tmp_path, "--samples-per-shard", 40, ranks=2)
    assert (tmp_path / "manifest.json").read_text() == (data / "manifest.json").read_text()


def test_an_append_refuses_to_move_a_known_path(data, source, tmp_path):
    copy, moved = shutil.copytree(data, tmp_path / "data"), shutil.copytree(source.parent, tmp_path / "source")
    (moved / "labels.csv").write_text("path,label,split\n0001.jpg,0,test\n0002.jpg,0,train\n")
    with pytest.raises(FastnoisyError, match=r"puts 0001\.jpg in test, and .* has it in train"):
        fastnoisy.shard(moved / "labels.csv", copy, append=True)
    assert {path.name: path.read_bytes() for path in copy.iterdir()} == {p.name: p.read_bytes() for p in data.iterdir()}


@pytest.mark.parametrize("in_tars", [False, True])
def test_data_may_lie_inside_its_source(tmp_path, in_tars):
    if in_tars:
        write_tar(tmp_path / "0.tar", {"a.jpg": jpeg(0), "a.cls": b"0", "b.jpg": jpeg(1), "b.cls": b"1"})
    else:
        write_files(tmp_path, {"0/a.jpg": jpeg(0), "1/b.jpg": jpeg(1)})
    (tmp_path / "data").mkdir()
    report = fastnoisy.shard(tmp_path, tmp_path / "data")
    assert (report["classes"], report["quarantined"]) == (["0", "1"], 0)
    assert fastnoisy.shard(tmp_path, tmp_path / "data", append=True) == report
    assert fastnoisy.shard(tmp_path, tmp_path / "second") == report
