"""How far auto believes a posterior from tuned features, and how fast its student learns."""

import micro_model  # noqa: F401
import pytest
import torch
from runs import train
from torch import nn

from fastnoisy.methods import auto
from fastnoisy.posterior import Beliefs
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training.checkpoints import read_whole
from fastnoisy.training.optimization import with_default_rates


@pytest.mark.parametrize(
    ("noise_rates", "expected"),
    [
        pytest.param((0.45, 0.0), 0.45, id="memorised features do not bring the wrong labels back"),
        pytest.param((0.0, 0.45), 0.45, id="weak first features do not keep them"),
        pytest.param((0.3, 0.4), 0.35, id="similar fits are averaged"),
        pytest.param((0.01, 0.07), 0.04, id="and so are fits that find little"),
    ],
)
def test_the_fit_that_finds_far_more_noise_decides(data, tmp_path, monkeypatch, noise_rates, expected):
    fit_pooled = auto.fit_pooled
    rates = iter(noise_rates)

    def fit_that_finds_the_next_rate(views, classes):
        model = fit_pooled(views, classes)
        given = views[0].given.clamp(min=0)
        rate = next(rates)
        candidates = torch.stack([given, (given + 1) % classes], 1)
        object.__setattr__(model, "fitted", Beliefs(candidates, torch.tensor([1 - rate, rate]).expand(len(given), 2)))
        return model

    monkeypatch.setattr(auto, "fit_pooled", fit_that_finds_the_next_rate)
    train(data, tmp_path / "run", method="auto", epochs=2)
    assert next(rates, None) is None
    targets = read_whole(max((tmp_path / "run").glob("checkpoint-*")))[0]["method/targets.values"]
    dataset = Dataset(data)
    ids = [id for id in dataset.split("train") if dataset.labels.given[id] >= 0]
    assert float(1 - targets[ids, dataset.labels.given[ids].tolist()].mean()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "gain"),
    [({}, 2), ({"image_size": 112}, 1), ({"image_size": None}, 1), ({"teacher": "none"}, 1), ({"init": "run"}, 1)],
)
def test_only_a_taught_student_of_small_images_gets_twice_the_rate(options, gain):
    settings = Settings(**{"teacher": "resnet18", "image_size": 64} | options)
    backbone = nn.BatchNorm2d(1)
    assert with_default_rates(settings, backbone).lr == gain * with_default_rates(Settings(), backbone).lr
