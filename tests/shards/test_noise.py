import numpy as np
import pytest
from helpers import write_table
from hypothesis import given
from hypothesis import strategies as st

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.noise import parse_noise
from fastnoisy.shards.oracle import oracle_labels

CIFAR = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
ROWS = np.arange(60_000)


def confusion(text, classes, seed=0, thumbnails=None):
    truth = ROWS % len(classes)
    counts = np.zeros((len(classes),) * 2)
    np.add.at(counts, (truth, parse_noise(text, classes, seed).corrupt(truth, ROWS, thumbnails)), 1)
    return counts / counts.sum(1, keepdims=True)


@given(rate=st.floats(0, 1), count=st.integers(2, 6), seed=st.integers())
def test_symmetric_and_pair_noise_have_their_matrices(rate, count, seed):
    same, classes = np.eye(count), CIFAR[:count]
    for kind, wrong in (
        ("symmetric", (1 - same) / (count - 1)),
        ("pair", np.roll(same, 1, 1)),
        ("asymmetric", np.roll(same, 1, 1)),
    ):
        assert confusion(f"{kind}:{rate}", classes, seed) == pytest.approx((1 - rate) * same + rate * wrong, abs=0.025)


def test_asymmetric_noise_follows_the_cifar_map():
    assert confusion("asymmetric:1", CIFAR).argmax(1).tolist() == [0, 1, 0, 5, 7, 3, 6, 7, 8, 1]


def test_noise_from_a_matrix(tmp_path):
    (path := tmp_path / "t.csv").write_text("6,4,0\n\n0;1;0\n.1 .1 .8\n")
    expected = np.array([[0.6, 0.4, 0], [0, 1, 0], [0.1, 0.1, 0.8]])
    assert confusion(f"matrix:{path}", CIFAR[:3]) == pytest.approx(expected, abs=0.02)
    for text, message in (("1,0\n0,1", "2 rows"), ("a,b\n1,0", "not a square"), ("1,0,0\n0,0,0\n0,0,1", "all zero")):
        path.write_text(text)
        with pytest.raises(FastnoisyError, match=message):
            confusion(f"matrix:{path}", CIFAR[:3])


def test_instance_noise_has_its_rate_and_follows_the_image():
    thumbnails = np.random.default_rng(0).normal(size=(len(ROWS), 192)) / 192**0.5
    assert confusion("instance:0.3", CIFAR, 0, thumbnails).diagonal() == pytest.approx(0.7, abs=0.02)
    assert ((confusion("instance:0.5", CIFAR, 0, thumbnails[ROWS % 10]) > 0).sum(1) == 2).all()


def test_an_oracle_column_is_hidden_in_train_and_scores_test(tmp_path):
    rows = [(n % 2, (n % 2) ^ (n < 3), n % 2, "train") for n in range(10)] + [(1, "", 1, "test")]
    source = write_table(tmp_path / "source", rows)
    report = fastnoisy.shard(source, tmp_path / "data", oracle_column="true_label", verified_fraction=0.2)
    assert [report["splits"][split]["verified"] for split in ("train", "test")] == [2, 1]
    assert report["oracle_noise"]["rate"] == 0.3


@pytest.mark.parametrize("kind", ["symmetric", "pair", "instance"])
def test_noise_hides_the_training_truth(data, tmp_path, kind):
    fastnoisy.shard(data.parent / "source/labels.csv", tmp_path, noise=f"{kind}:1", verified_fraction=0.2)
    dataset = Dataset(tmp_path)
    labels, oracle, train, test = dataset.labels, oracle_labels(dataset), dataset.split("train"), dataset.split("test")
    assert (labels.given[train] != oracle[train]).all()
    revealed = np.intersect1d(labels.with_verified(), train)
    assert len(revealed) == 14
    assert (labels.verified[revealed] == oracle[revealed]).all()
    assert (oracle[test] == -1).all()
    assert (labels.verified[test] >= 0).all()
    assert (labels.given[test] != labels.verified[test]).all()
