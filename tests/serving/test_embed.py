import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import fastnoisy
from fastnoisy.shards.dataset import Dataset


def test_embed_writes_every_sample_with_its_path_and_replaces_only_its_own_file(data, tmp_path, pretrained_model):
    for _ in range(2):
        result = fastnoisy.embed(data, tmp_path / "features.parquet", model=pretrained_model)
    table, dataset = pq.read_table(tmp_path / "features.parquet").to_pydict(), Dataset(data)
    assert table["path"] == dataset.keys()
    assert [table["split"].count(name) for name in ("train", "val", "test")] == [70, 13, 21]
    features, test = np.array(table["features"]), dataset.split("test")
    assert features.shape == (104, result["width"])
    distances = np.linalg.norm(features[test, None] - features[test], axis=2) + 1e9 * np.eye(len(test))
    truth = dataset.labels.verified[test]
    assert (truth[distances.argmin(1)] == truth).mean() > 0.9

    copy = shutil.copytree(data, tmp_path / "data")
    with pytest.raises(fastnoisy.FastnoisyError, match="not written by `fastnoisy embed`"):
        fastnoisy.embed(copy, copy / "index.parquet", model=pretrained_model)
    with pytest.raises(fastnoisy.FastnoisyError, match=r"ends in \.parquet"):
        fastnoisy.embed(data, tmp_path / "features.npy", model=pretrained_model)
