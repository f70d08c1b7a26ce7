import numpy as np
import pytest
import torch
from helpers import TINY, jpeg, samples_of, weights, write_files, write_table, write_tar

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Stream
from fastnoisy.loading.order import training_plans
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.urls import Url, locate

WIDE = "s3://bucket/wide"


@pytest.fixture(autouse=True)
def empty_cache(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNOISY_CACHE", str(tmp_path / "cache"))
    s3.sent.clear()
    s3.faults.clear()


@pytest.fixture(scope="module")
def wide(s3, tmp_path_factory):
    """48 shards of 8 samples, here and at WIDE."""
    folder = tmp_path_factory.mktemp("wide")
    source = write_table(folder / "source", [(n % 4, n % 4, "", "train") for n in range(384)])
    fastnoisy.shard(source, folder / "data", samples_per_shard=8)
    s3.fs.put(f"{folder}/data/", WIDE, recursive=True)
    return Dataset(folder / "data")


def read_epoch(dataset, wide, rank=0, ranks=1, epoch=0):
    streams, world, seen = [Stream(dataset.split("train"), 12)], World(torch.device("cpu"), rank, ranks), []
    for plan in training_plans(dataset, streams, Settings(order="shards"), epoch, 8, world):
        for sample, encoded in zip(plan.ids, dataset.read_many(plan.ids.tolist()), strict=True):
            assert (encoded == wide.read(sample)).all()
        seen += plan.ids[plan.weights > 0].tolist()
    return seen


def test_sharding_from_a_url_to_a_url(s3, data):
    s3.fs.put(f"{data.parent}/source/", "bucket/source", recursive=True)
    report = fastnoisy.shard("s3://bucket/source/labels.csv", "s3://bucket/data/", samples_per_shard=10)
    assert report["splits"] == fastnoisy.inspect("s3://bucket/data", verify=True)["splits"]
    assert samples_of("s3://bucket/data") == samples_of(data)
    assert [name for name in s3.fs.ls("bucket/data") if "/." in name] == ["bucket/data/.fastnoisy-shard.json"]
    with pytest.raises(FastnoisyError, match="already holds"):
        fastnoisy.shard("s3://bucket/source/labels.csv", "s3://bucket/data")
    with pytest.raises(FastnoisyError, match=r"bucket of .* does not exist"):
        fastnoisy.shard("s3://bucket/source/labels.csv", "s3://no-such-bucket/data")


@pytest.mark.parametrize(("name", "inner"), [("folders", ""), ("tars", "/{0..1}.tar")])
def test_remote_folders_and_tars(s3, tmp_path, name, inner):
    write_files(
        tmp_path / "folders",
        {"cat/a b#?::c.jpg": jpeg(0), "dog/é/[b].jpg": jpeg(1), "dog/.DS_Store": "", "dog/e.jpg": ""},
    )
    for number in range(2):
        write_tar(tmp_path / f"tars/{number}.tar", {"a.jpg": jpeg(number), "a.cls": b"%d" % number})
    for path in filter(lambda path: path.is_file(), (tmp_path / name).rglob("*")):
        s3.fs.pipe_file(f"bucket/{path.relative_to(tmp_path)}", path.read_bytes())
    there = fastnoisy.shard(f"s3://bucket/{name}{inner}", tmp_path / "there")
    assert there == fastnoisy.shard(tmp_path / name, tmp_path / "here")
    assert samples_of(tmp_path / "there") == samples_of(tmp_path / "here")


def test_training_at_a_url_equals_training_here(wide, tmp_path):
    options = TINY | {"method": "dat", "epochs": 1}
    fastnoisy.train(WIDE, tmp_path / "there", **options)
    fastnoisy.train(wide.folder, tmp_path / "here", order="shards", **options)
    torch.testing.assert_close(weights(tmp_path / "there"), weights(tmp_path / "here"), rtol=0, atol=0)
    assert fastnoisy.eval(tmp_path / "there", split="val") == fastnoisy.eval(tmp_path / "here", split="val")


@pytest.mark.parametrize(("nodes", "ranks_on_node"), [(2, 1), (2, 3), (3, 2)])
def test_a_node_downloads_its_own_share_once(s3, wide, tmp_path, monkeypatch, nodes, ranks_on_node):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks_on_node))
    total, seen = sum(shard["bytes"] for shard in wide.manifest["shards"]), []
    for node in range(nodes):
        monkeypatch.setenv("FASTNOISY_CACHE", str(tmp_path / str(node)))
        s3.sent.clear()
        for rank in range(node * ranks_on_node, (node + 1) * ranks_on_node):
            dataset = Dataset(WIDE)
            seen += [n for epoch in (0, 1) for n in read_epoch(dataset, wide, rank, nodes * ranks_on_node, epoch)]
        assert sum(s3.sent["dummy"]) == pytest.approx(total / nodes, rel=0.1)
    assert (np.bincount(seen) == 2).all()


def test_a_small_cache_keeps_its_bound_and_does_not_thrash(s3, wide, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNOISY_CACHE_GB", str(400_000 / 1e9))
    assert sorted(read_epoch(Dataset(WIDE), wide)) == list(range(384))
    assert sum(path.stat().st_size for path in (tmp_path / "cache/downloads").iterdir()) <= 400_000
    total = sum(shard["bytes"] for shard in wide.manifest["shards"])
    assert 0.5 * total < sum(s3.sent["dummy"]) < 1.5 * total


@pytest.mark.parametrize(
    "fault", [lambda body: body[: len(body) // 2], lambda body: body[::-1]], ids=["cut", "garbled"]
)
@pytest.mark.parametrize("whole", [True, False])
def test_a_broken_stream_is_retried(s3, wide, fault, whole):
    dataset = Dataset(WIDE)
    dataset.expect(np.arange(8 if whole else 1))
    s3.faults += [fault] * 2
    assert (dataset.read(0) == wide.read(0)).all()
    assert not s3.faults


@pytest.mark.parametrize("whole", [True, False])
def test_lasting_damage_fails_loudly(s3, wide, whole):
    dataset = Dataset(WIDE)
    dataset.expect(np.arange(8 if whole else 1))
    s3.faults += [lambda body: body[::-1]] * 99
    with pytest.raises(FastnoisyError, match=r"wide/train-000000\.tar"):
        dataset.read(0)


def test_a_damaged_cache_is_mended(wide, tmp_path):
    read_epoch(Dataset(WIDE), wide)
    cached = [path for path in (tmp_path / "cache/downloads").iterdir() if path.stat().st_size]
    assert len(cached) >= len(wide.manifest["shards"])
    for path in cached:
        path.write_bytes(bytes(path.stat().st_size))
    assert (Dataset(WIDE).read(0) == wide.read(0)).all()


def test_locate(tmp_path):
    assert [locate(f"file://{tmp_path}"), locate("gs://a/b/") / "../c"] == [tmp_path, Url("gs://a/c")]
    with pytest.raises(FastnoisyError, match="Use s3:// or gs://"):
        fastnoisy.inspect("s4://bucket/data")


def test_data_inside_a_remote_source_is_no_class(s3):
    for label in range(2):
        s3.fs.pipe_file(f"bucket/nested/{label}/a.jpg", jpeg(label))
    report = fastnoisy.shard("s3://bucket/nested", "s3://bucket/nested/data")
    s3.fs.pipe_file("bucket/nested/data/plot.png", jpeg(5))
    assert fastnoisy.shard("s3://bucket/nested", "s3://bucket/nested/data", append=True) == report
