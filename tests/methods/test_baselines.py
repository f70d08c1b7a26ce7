"""The baseline methods against their papers' equations, written out plainly."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from method_steps import CPU, GIVEN, NONE, TRUE, batch_of, build
from torch.nn import functional as F

from fastnoisy.distributed.world import World
from fastnoisy.methods import SampleTable, d2l, sample_table
from fastnoisy.methods.forward import anchor_confusion
from fastnoisy.methods.noise_rate import NoiseRate

Y = F.one_hot(GIVEN).float()


def assert_same_loss(method, formula, *widths):
    """Compare the values, and the gradients with respect to each head's logits."""
    outputs, batch = tuple(torch.randn(10, width, requires_grad=True) for width in widths or (4,)), batch_of(10)
    expected = formula(*(logits.softmax(1) for logits in outputs))
    actual = method.loss(method.between(outputs, batch), batch)["loss"]
    torch.testing.assert_close(*((x, *torch.autograd.grad(x, outputs)) for x in (actual, expected)))


def test_soft_and_hard_bootstrap():
    assert_same_loss(build("bootstrap", GIVEN, NONE), lambda p: -((0.95 * Y + 0.05 * p) * p.log()).sum(1).mean())
    hard = build("bootstrap", GIVEN, NONE, bootstrap={"hard": True})
    assert_same_loss(hard, lambda p: -((0.8 * Y + 0.2 * F.one_hot(p.argmax(1), 4)) * p.log()).sum(1).mean())


def test_forward():
    method = build("forward", GIVEN, NONE)
    assert [stage.epochs for stage in method.stages()] == [3, 7]
    assert_same_loss(method, lambda p: F.nll_loss(p.log(), GIVEN))
    confusion = torch.rand(4, 4).softmax(1)
    method.state.load_state_dict({"confusion": confusion})  # as format version 2 saved it
    assert_same_loss(method, lambda p: F.nll_loss((p @ confusion).log(), GIVEN))
    counted = build("forward", GIVEN.repeat(50), TRUE.repeat(50))
    assert counted.stages()[0].epochs == 0
    assert counted.labeller.evidence[:, 3].exp().tolist() == pytest.approx([0, 0, 0.5, 0.5], abs=0.01)


@pytest.mark.parametrize("most_logits", [50_000_000, 400])
def test_forward_takes_each_row_at_the_97th_percentile(monkeypatch, most_logits):
    monkeypatch.setattr("fastnoisy.methods.forward._MOST_LOGITS", most_logits)
    logits = torch.randn(1000, 10)
    p = logits.softmax(1)
    confusion = anchor_confusion(lambda ids: logits[ids], np.arange(1000), torch.full((10,), 100))
    torch.testing.assert_close(confusion.dense(), p[p.argsort(0)[969]])


@pytest.mark.parametrize(("rate", "kept"), [(0, 10), (0.3, 7), (1, 1)])
def test_coteaching(rate, kept):
    def formula(p, q):
        first, second = (F.nll_loss(x.log(), GIVEN, reduction="none") for x in (p, q))
        return first[second.argsort()[:kept]].mean() + second[first.argsort()[:kept]].mean()

    assert_same_loss(build("coteaching", GIVEN, NONE, coteaching={"noise_rate": rate}), formula, 4, 4)


def test_the_noise_rate_is_estimated_past_the_networks_own_errors():
    truth, noise = torch.randint(4, (4000,)), NoiseRate(World(CPU))
    logits = 1.5 * F.one_hot(truth) + torch.randn(4000, 4)
    assert (logits.argmax(1) != truth).float().mean() > 0.25
    noise.start_step(0.1)
    noise.observe(logits, (truth + (torch.rand(4000) < 0.3)) % 4, torch.ones(4000))
    assert noise.value() == pytest.approx(0.3, abs=0.08)


def test_pencil_in_its_three_phases():
    method = build("pencil", GIVEN, NONE, epochs=430, pencil={"compatibility": 0.7, "entropy": 0.4})
    assert (method.start, method.end, method.rate) == (215, 344, pytest.approx(600 / 128 / 10, rel=0.01))
    label_logits = (4 * Y).requires_grad_()

    def kl(p):
        return (p * (p.log() - label_logits.log_softmax(1))).sum(1)

    def second_phase(p):
        moving = kl(p).sum() + 0.7 * F.cross_entropy(label_logits, GIVEN, reduction="sum")
        (label_logits.grad,) = torch.autograd.grad(moving, label_logits, retain_graph=True)
        return (kl(p) - 0.4 * (p * p.log()).sum(1)).mean()

    for epoch, formula in (
        (214, lambda p: F.nll_loss(p.log(), GIVEN)),
        (215, second_phase),
        (344, lambda p: kl(p).mean()),
    ):
        method.start_epoch(epoch, None)
        assert_same_loss(method, formula)
        if epoch == 215:
            label_logits = (label_logits - method.rate * label_logits.grad).detach()
        torch.testing.assert_close(4 * Y + method.shifts.read(torch.arange(10)), label_logits.detach())


@pytest.mark.parametrize("dimensions", [2, 5])
def test_local_dimensions(dimensions):
    points = torch.rand(2000, dimensions) @ torch.linalg.qr(torch.randn(30, dimensions)).Q.T
    assert d2l.local_dimensions(points).mean() == pytest.approx(dimensions, rel=0.15)


def test_d2l_waits_turns_once_and_rolls_back(monkeypatch):
    method, calls = build("d2l", GIVEN, NONE, epochs=30), []
    services = SimpleNamespace(
        features=lambda ids: torch.zeros(len(ids), 2), keep=calls.append, restore=lambda _: calls.append("back")
    )
    for epoch, lid in enumerate([5, 5, 5, 5, 5, 9, 5, 4.2, 4, 4.1, 4.1, 4.2, 6, 8]):
        monkeypatch.setattr(d2l, "local_dimensions", lambda _, lid=lid: torch.tensor([float(lid)]))
        method.end_epoch(epoch, services)
    assert calls == ["previous"] * 12 + ["back"]
    alpha = float(np.exp(-14 / 30 * 8 / 4))
    assert_same_loss(method, lambda p: -((alpha * Y + (1 - alpha) * F.one_hot(p.argmax(1), 4)) * p.log()).sum(1).mean())


def test_xiao_follows_the_gradient_of_the_labels_likelihood():
    method = build("xiao", GIVEN, torch.cat([TRUE[:5], NONE[5:]]))
    channels = torch.stack(
        [torch.eye(4), (1 - torch.eye(4)) / 3, method.confusing.evidence.exp().T]
    )  # [type, true, given]
    outputs, batch = (torch.randn(10, 4, requires_grad=True), torch.randn(10, 3, requires_grad=True)), batch_of(10)
    p, types = (logits.softmax(1) for logits in outputs)
    possible = torch.cat([F.one_hot(TRUE[:5], 4), torch.ones(5, 4)])
    expected = -torch.einsum("nt,nz,ztg,ng->n", p * possible, types, channels, Y).log().mean()
    actual = method.loss(method.between(outputs, batch), batch)["loss"]
    torch.testing.assert_close(*(torch.autograd.grad(loss, outputs) for loss in (actual, expected)))


def test_elr():
    method, targets = build("elr", GIVEN, NONE), torch.zeros(10, 4)

    def formula(p):
        targets.copy_(0.7 * targets + 0.3 * p.detach())
        return F.nll_loss(p.log(), GIVEN) + 3 * (1 - (p * targets).sum(1)).log().mean()

    for _ in range(3):
        assert_same_loss(method, formula)


@given(classes=st.integers(2, 60), seed=st.integers(0, 99))
def test_a_sample_table_keeps_each_rows_largest_entries_and_ignores_filler(classes, seed):
    torch.manual_seed(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sample_table, "BUDGET", 0)
        table = SampleTable(10, classes, World(CPU))
    rows, batch = torch.randn(10, classes), batch_of(10)
    batch.weights[7:] = 0
    table.write(batch, rows)
    smallest_kept = rows.abs().topk(classes if classes <= 16 else 8).values[:, -1:]
    assert torch.equal(table.read(batch.ids), rows * (rows.abs() >= smallest_kept) * (batch.weights[:, None] > 0))


def test_a_table_of_ten_million_samples_and_its_checkpoint_fit_in_4_gb():
    with torch.device("meta"):
        table = SampleTable(10_000_000, 1000, World(torch.device("meta")))
    assert 2 * sum(buffer.nbytes for buffer in table.buffers()) < 4e9
