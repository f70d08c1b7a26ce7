"""The methods with a confusion matrix, and the audit, at the most classes that a data set can have."""

import micro_model  # noqa: F401
import numpy as np
import pytest
from helpers import TINY, noisy_rows, weights, write_table

import fastnoisy
from fastnoisy.shards.format import MAX_CLASSES


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    fastnoisy.shard(write_table(folder / "source", noisy_rows(40)), folder / "data", workers=1)
    fastnoisy.classes(folder / "data", add=[f"class {number}" for number in range(MAX_CLASSES - 4)])
    return folder / "data"


@pytest.mark.parametrize("method", ["auto", "expertnet", "forward", "xiao"])
def test_a_method_trains_and_its_weights_grow_only_in_line_with_the_classes(many, tmp_path, method):
    options = TINY | {"method": method, "model": "micro_cnn"}
    if method == "expertnet":
        options["expertnet"] = {"expert_width": 4}
    fastnoisy.train(many, tmp_path / "run", **options)
    saved = weights(tmp_path / "run")
    assert saved["head.weight"].isfinite().all()
    assert max(tensor.numel() for tensor in saved.values()) <= 64 * MAX_CLASSES
    if method == "auto":
        score = fastnoisy.eval(tmp_path / "run", report=tmp_path / "page.html")
        assert score["with_given_label"]["accuracy"] > 0.5
        assert (tmp_path / "page.html").stat().st_size < 1e6


def test_the_audit_takes_them_too(many, tmp_path):
    labels = np.array([truth for truth, _, _, split in noisy_rows(40) if split == "train"])
    paths = [f"{row:04d}.{'png' if row % 5 == 0 else 'jpg'}" for row in range(40)]
    features = np.eye(4)[labels] + np.random.default_rng(0).normal(0, 0.1, (40, 4))
    np.savez(tmp_path / "features.npz", features=features, paths=paths)
    summary = fastnoisy.audit(many, tmp_path / "audit", features=tmp_path / "features.npz")
    assert summary["samples"] == 35
    assert 3 / 35 <= summary["noise_rate"] < 0.25  # 7 labels are wrong, and 3 of those are verified
