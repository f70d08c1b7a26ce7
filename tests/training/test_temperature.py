import micro_model  # noqa: F401
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import train
from scipy.optimize import minimize_scalar

from fastnoisy.distributed.world import World
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training.temperature import TemperatureFit
from fastnoisy.training.trained import Trained


def best_temperature(logits, truth):
    def loss(temperature):
        return torch.nn.functional.cross_entropy(logits.double() / temperature, truth).item()

    return minimize_scalar(loss, bounds=(0.25, 4), method="bounded", options={"xatol": 1e-6}).x


@given(st.floats(0.1, 10), st.integers(2, 30), st.integers(0, 99))
def test_the_fit_finds_the_least_loss_within_its_bounds(overconfidence, classes, seed):
    torch.manual_seed(seed)
    logits = 2 * torch.randn(300, classes)
    truth = torch.multinomial(logits.softmax(1), 1)[:, 0]
    logits *= overconfidence
    weights = (torch.arange(300) < 250).float()
    fit = TemperatureFit(World(torch.device("cpu")))
    for rows in torch.arange(300).split(64):
        fit.add(logits[rows], truth[rows], weights[rows])
    assert fit.result() == pytest.approx(best_temperature(logits[:250], truth[:250]), rel=0.003)


def test_logits_that_say_nothing_keep_their_temperature():
    fit = TemperatureFit(World(torch.device("cpu")))
    fit.add(torch.zeros(30, 3), torch.arange(30) % 3, torch.ones(30))
    assert fit.result() == 1


def test_a_score_fits_the_temperature_on_twenty_verified_samples_or_more(data, tmp_path):
    train(data, tmp_path, model="micro_cnn", method="ce", epochs=1)
    trained = Trained.load(tmp_path)
    dataset = Dataset(data)
    evaluator = trained.evaluator(dataset)

    def score(split, **options):
        return evaluator.score(dataset.split(split), dataset.labels, dataset.classes, 16, **options)

    verified = np.intersect1d(dataset.split("train"), dataset.labels.with_verified())
    expected = best_temperature(evaluator.logits(verified, 16), torch.tensor(dataset.labels.verified[verified]).long())
    assert 0.26 < expected < 3.9
    assert score("train", fit_temperature=True) == score("train") | {"temperature": pytest.approx(expected, rel=0.003)}
    assert score("val", fit_temperature=True) == score("val") | {"temperature": 1}
