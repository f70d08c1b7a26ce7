from types import SimpleNamespace

import pytest
from helpers import DEVICE

from fastnoisy import FastnoisyError
from fastnoisy.cli import diagnosis
from fastnoisy.cli.doctor import print_diagnosis
from fastnoisy.cli.speeds import decoding_speed
from fastnoisy.distributed.world import World
from fastnoisy.shards.dataset import Dataset


def test_each_rank_decodes_its_own_part(data, monkeypatch):
    read = []
    read_many = Dataset.read_many
    monkeypatch.setattr(Dataset, "read_many", lambda self, samples: read.extend(samples) or read_many(self, samples))
    assert decoding_speed(data, World(DEVICE, rank=1, size=2))["images_per_second"] > 0
    assert set(read) >= set(range(52, 104))


def test_another_data_set_than_rank_zeros_is_a_fault(data):
    with pytest.raises(FastnoisyError, match="Give every node the same copy"):
        diagnosis._same_data(data, SimpleNamespace(on_main=lambda _: "another fingerprint"))


@pytest.mark.parametrize("decoding", [900, 3000])
def test_the_report_says_when_training_would_wait_for_images(capsys, decoding):
    checks = [{"check": "device", "rank": rank, "needed": True, "ok": True, "detail": "cpu"} for rank in (0, 1)]
    print_diagnosis({"checks": checks, "images_per_second": {"decoding": decoding, "training": 2000}})
    printed = capsys.readouterr().out
    assert f"All ranks: decoding {decoding:,} images/s, training 2,000 images/s." in printed
    assert ("would wait for images" in printed) == (decoding < 2000)
