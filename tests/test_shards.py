import json
import shutil

import numpy as np
import pytest
import webdataset
from helpers import noisy_rows, write_table
from hypothesis import given
from hypothesis import strategies as st

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.files import exclusive
from fastnoisy.hashing import stratified
from fastnoisy.shards import writer
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.noise import SymmetricNoise
from fastnoisy.shards.oracle import oracle_labels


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


def test_noise_hides_the_training_truth(source, tmp_path):
    fastnoisy.shard(source, tmp_path, noise="symmetric:1", verified_fraction=0.2)
    dataset = Dataset(tmp_path)
    labels, oracle, train, test = dataset.labels, oracle_labels(dataset), dataset.split("train"), dataset.split("test")
    assert (labels.given[train] != oracle[train]).all()
    revealed = np.intersect1d(labels.with_verified(), train)
    assert len(revealed) == 14
    assert (labels.verified[revealed] == oracle[revealed]).all()
    assert (oracle[test] == -1).all()
    assert (labels.verified[test] >= 0).all()
    assert (labels.given[test] != labels.verified[test]).all()


@given(rate=st.floats(0, 1), classes=st.integers(2, 6), seed=st.integers())
def test_symmetric_noise_has_its_rate(rate, classes, seed):
    shares = (
        np.bincount(SymmetricNoise(rate).corrupt(np.zeros(20_000, np.int32), classes, seed), minlength=classes) / 20_000
    )
    assert shares == pytest.approx([1 - rate] + [rate / (classes - 1)] * (classes - 1), abs=0.02)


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
        patch.setattr(writer, "write_json", lambda *_: 1 / 0)
        fastnoisy.shard(source, tmp_path, samples_per_shard=10)
    with pytest.raises(FastnoisyError, match="did not finish"):
        fastnoisy.inspect(tmp_path)
    assert fastnoisy.shard(source, tmp_path)["shards"] == len(list(tmp_path.glob("*.tar"))) == 3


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
    (copy / "manifest.json").write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(FastnoisyError, match="Upgrade"):
        fastnoisy.inspect(copy)
