"""The probe, the methods that wait for it, the clean stream's weight, and the noise rate from the posterior."""

from types import SimpleNamespace

import micro_model  # noqa: F401
import numpy as np
import pytest
import torch
from helpers import metrics
from hypothesis import given
from hypothesis import strategies as st
from method_steps import CPU
from run_jobs import run
from runs import assert_same_weights
from torch.nn import functional as F

from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch
from fastnoisy.methods import Stage, find_method, probe
from fastnoisy.methods.clean_stream import clean_weight
from fastnoisy.methods.noise_rate import NoiseRate
from fastnoisy.models.backbone import Backbone
from fastnoisy.settings import Settings, resolve
from fastnoisy.shards.labels import Labels

SAMPLES = 4000
IDS = torch.arange(SAMPLES)
TRUTH = IDS % 4
GIVEN = (TRUTH + (IDS // 4 % 5 < 2)) % 4  # 40% are wrong
WAITING = ["dat", "coteaching", "elr", "pencil", "d2l"]


def labels_of(verified=0, **more):
    known = torch.where(verified > IDS, TRUTH, -1)
    return Labels(GIVEN.numpy(), known.numpy(), **{"holds_out_by_id": False} | more)


def prepared(name, verified=0, **options):
    settings = resolve(None, {"pretrained": False, "epochs": 20} | options)
    method = find_method(name)(settings, Backbone("micro_cnn", pretrained=False, image_size=8), 4)
    services = SimpleNamespace(device=CPU, cluster=World(CPU), side_model=lambda *_: None)
    method.prepare(labels_of(verified), services)
    return method


def in_probe(watcher):
    return watcher.weights(Batch(None, IDS, torch.ones(SAMPLES), (SAMPLES,))) == 0


def show(method, *, memorises):
    """Show the method all samples in a third of the run, and return the gradient of its loss in the head's logits."""
    predicted = torch.where(in_probe(method.probe), TRUTH, GIVEN) if memorises else TRUTH
    logits = (3.0 * F.one_hot(predicted)).requires_grad_()
    batch = Batch(None, IDS, torch.full((SAMPLES,), 1 / SAMPLES), (SAMPLES,))
    method.start_epoch(6, Stage("train", 20))
    method.start_step(0.33)
    outputs = method.between((logits,) * {"dat": 4, "coteaching": 2}.get(method.settings.method, 1), batch)
    gradient = torch.autograd.grad(method.loss(outputs, batch)["loss"], logits)[0]
    method.start_step(0.35)
    return gradient


@given(seed=st.integers(0, 99), size=st.integers(1, 5))
def test_the_probe_takes_whole_groups_of_unchecked_labels(seed, size):
    labels = labels_of(verified=600, read_groups=lambda: np.arange(SAMPLES) // size)
    chosen = in_probe(probe.Probe(labels, Settings(seed=seed), World(CPU))).numpy()
    assert 85 <= chosen.sum() <= 340
    assert not chosen[:600].any()
    assert not np.intersect1d(labels.groups[chosen], labels.groups[~chosen]).size


@pytest.mark.parametrize(
    "labels",
    [labels_of(verified=2500), labels_of(holds_out_by_id=True), labels_of(read_groups=lambda: np.arange(SAMPLES) % 3)],
    ids=["few labels", "a released format", "three groups"],
)
def test_with_no_probe_the_remedies_act_in_full(labels):
    watcher = probe.Probe(labels, Settings(), World(CPU))
    assert not in_probe(watcher).any()
    assert watcher.need() == 1


@pytest.mark.parametrize("name", WAITING)
def test_no_method_learns_the_probes_labels(name):
    first, second = (prepared(name, method=name) for _ in range(2))
    chosen = in_probe(first.probe)
    own = second.labels if name == "dat" else second.given
    setattr(second, "labels" if name == "dat" else "given", torch.where(chosen, (own + 1) % 4, own))
    for method in (first, second):
        method.probe.observe = lambda *_: None
    torch.testing.assert_close(show(first, memorises=False), show(second, memorises=False))


@pytest.mark.parametrize("memorises", [False, True])
def test_the_remedies_wait_for_memorising(memorises):
    methods = {name: prepared(name, method=name) for name in WAITING}
    methods["dat"].noise.from_posterior.fill_(0.4)
    for method in methods.values():
        show(method, memorises=memorises)
    assert methods["dat"].module.beta == (10 if memorises else 0)
    assert methods["coteaching"].risen == memorises
    assert methods["elr"].strength == pytest.approx(3 if memorises else 0.35)

    methods["pencil"].end_epoch(6, None)
    methods["pencil"].start_epoch(7, None)
    assert methods["pencil"].start == (7 if memorises else 15)

    services = SimpleNamespace(features=lambda ids: torch.randn(len(ids), 9), keep=len, restore=len)
    methods["d2l"].end_epoch(6, services)  # LID leaps from 0
    assert (methods["d2l"].alpha < 1) == memorises


@pytest.mark.parametrize("name", ["coteaching", "elr", "pencil"])
def test_waiting_can_be_switched_off(name):
    assert not prepared(name, **{name: {"wait": False}}).probe.is_used


@pytest.mark.parametrize("name", ["dat", "pencil"])
def test_a_run_with_a_probe_resumes_exactly(data, tmp_path, monkeypatch, name):
    monkeypatch.setattr(probe, "_FEWEST", 1)
    monkeypatch.setattr(probe, "_SHARE", 0.3)
    monkeypatch.setattr(probe, "ONSET", -1)
    job = {"data": data, "method": name, "model": "micro_cnn", "pretrained": False, "batch_size": 16, "epochs": 4}
    run(job | {"run": tmp_path / "whole"})
    run(job | {"run": tmp_path / "cut", "signal": 7})
    run(job | {"run": tmp_path / "cut"})
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")
    assert ("memorised" in metrics(tmp_path / "cut")[-1]) == (name == "dat")


@pytest.mark.parametrize("name", WAITING)
def test_a_finished_run_can_be_given_more_epochs(data, tmp_path, name):
    job = {"data": data, "run": tmp_path, "method": name, "model": "micro_cnn", "pretrained": False}
    assert [run(job | {"epochs": epochs})["epochs"] for epochs in (1, 2)] == [1, 2]


@pytest.mark.parametrize(
    ("clean", "samples", "classes", "weight"), [(250, 5000, 10, 0.15), (50, 100, 10, 1), (47_570, 1_047_570, 14, 1)]
)
def test_the_clean_streams_weight(clean, samples, classes, weight):
    assert clean_weight(labels_of(), clean, samples, classes) == pytest.approx(weight)
    assert clean_weight(labels_of(holds_out_by_id=True), clean, samples, classes) == 1


@pytest.mark.parametrize("name", ["dat", "xiao", "expertnet"])
def test_a_few_verified_samples_make_a_light_stream(name):
    method = prepared(name, verified=200, **({"expertnet": {"holdout": 0}} if name == "expertnet" else {}))
    assert [stream.batch_size for stream in method.start_epoch(0, None)] == [64, 10]
    batch = Batch(torch.randn(4, 3, 8, 8), torch.tensor([0, 1, 2, 3]), torch.ones(4), (2, 2))
    if name == "dat":
        outputs = method.module(batch)
        expected = 0.15 * F.cross_entropy(outputs[0][2:], TRUTH[2:4], reduction="sum")
        torch.testing.assert_close(method.loss(outputs, batch)["clean_ce"], expected)
        assert len(outputs[2]) == 4
    else:
        assert method.before(batch).weights.tolist() == pytest.approx([1, 1, 0.15, 0.15])


@pytest.mark.parametrize("memorises", [False, True])
def test_the_running_noise_rate_rests_while_the_network_memorises(memorises):
    method = prepared("dat", method="dat")
    show(method, memorises=memorises)
    before = float(method.noise.value())
    method.start_step(0.6)
    method.noise.observe(9.0 * F.one_hot((GIVEN + 1) % 4), GIVEN, torch.ones(SAMPLES))
    assert method.noise.value() == pytest.approx(before if memorises else 1, abs=0.01)


def test_a_pretrained_backbones_posterior_gives_the_noise_rate_once():
    truth = np.arange(600) % 4
    labels = Labels((truth + (np.arange(600) // 4 % 10 < 3) * (1 + np.arange(600) // 40 % 3)) % 4, np.full(600, -1))
    passes = []

    def features(ids):
        passes.append(len(ids))
        return 4 * F.one_hot(torch.from_numpy(truth[ids]), 16) + torch.randn(len(ids), 16)

    noise = NoiseRate(World(CPU))
    for settings in (Settings(pretrained=False), Settings(init="run"), Settings(), Settings()):
        noise.fit_posterior(labels, 4, settings, SimpleNamespace(features=features))
    assert passes == [600]
    noise.start_step(0.3)
    given_labels = torch.from_numpy(labels.given)
    noise.observe(9.0 * F.one_hot(given_labels), given_labels, torch.ones(600))  # a network that has memorised
    assert noise.value() == pytest.approx(0.3, abs=0.03)
