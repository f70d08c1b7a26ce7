"""Each method's one-pass gradients against its paper's Algorithm 1, written out step by step."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import relative_error
from method_steps import CPU, GIVEN, NONE, TRUE, batch_of, build
from torch.nn import functional as F

from fastnoisy.methods import METHODS
from fastnoisy.methods.confusion import estimate_confusion
from fastnoisy.shards.labels import Labels

KERNELS = pytest.mark.parametrize("kernels", ["torch", *([] if torch.cuda.is_available() else ["triton"])])


def step(method, batch):
    passes = []
    method.module.backbone.register_forward_hook(lambda *_: passes.append(1))
    method.loss(method.between(method.module(batch), batch), batch)["loss"].backward()
    assert len(passes) == 1


def assert_same_gradients(actual, expected):
    for (name, ours), theirs in zip(actual.named_parameters(), expected.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-4, name


@KERNELS
@pytest.mark.parametrize("has_clean", [True, False])
def test_dat_is_algorithm_1(kernels, has_clean):
    alpha, beta, batch = 0.3, 7.0, batch_of(6, 4)
    verified = torch.cat([NONE[:6], TRUE[6:]]) if has_clean else NONE
    method = build("dat", GIVEN, verified, kernels=kernels, dat={"alpha": alpha, "beta": beta})
    for head in (method.module.head, method.module.rival):
        torch.nn.init.normal_(head.weight, std=3)
    model = copy.deepcopy(method.module)
    g, h, rival, noisy, clean = model.backbone, model.head, model.rival, batch.images[:6], batch.images[6:]

    def descend(loss, *modules):
        loss.backward(inputs=[parameter for module in modules for parameter in module.parameters()])

    def entropy(p):
        return -(p * p.log()).sum(1)

    def discrepancy():
        p, q = h(g(clean)).softmax(1), rival(g(clean)).softmax(1)
        m = (p + q) / 2
        return ((p * (p / m).log() + q * (q / m).log()).sum(1) / 2 + entropy(p) + entropy(q)).mean()

    descend(
        F.cross_entropy(h(g(noisy)), GIVEN[:6]) + F.cross_entropy(rival(g(noisy)), GIVEN[:6]), h, rival, g
    )  # line 7
    if has_clean:
        descend(F.cross_entropy(h(g(clean)), TRUE[6:]), h, g)  # line 8
    descend(-alpha * discrepancy(), rival)  # line 9
    descend(beta * discrepancy(), g)  # line 10
    step(method, batch)
    assert_same_gradients(method.module, model)


@KERNELS
def test_expertnet_is_algorithm_1(kernels):
    method, batch = (
        build("expertnet", GIVEN, TRUE, kernels=kernels, expertnet={"expert_lr": 0.01, "holdout": 0, "anchor": 0}),
        batch_of(10),
    )
    torch.nn.init.normal_(method.teacher.rest[-1].weight)
    amateur, expert = copy.deepcopy(method.module), copy.deepcopy(method.teacher)
    optimizer = torch.optim.Adam(expert.parameters(), 0.01)

    def predict(z):
        return expert.rest(expert.first(z)) + z[:, :4].log() + z[:, 4:] @ expert.log_likelihood

    with torch.no_grad():
        z = torch.cat([amateur.classify(batch.images).softmax(1), F.one_hot(GIVEN)], 1)  # lines 4 and 5
    F.cross_entropy(predict(z), TRUE).backward()  # line 6
    optimizer.step()
    corrected = predict(z).softmax(1).detach()  # line 7
    F.cross_entropy(amateur.classify(batch.images), corrected).backward()  # line 8
    step(method, batch)
    assert_same_gradients(method.teacher, expert)
    assert_same_gradients(method.module, amateur)


def test_ce_is_cross_entropy_and_ignores_filler_rows():
    method, batch = build("ce", GIVEN, NONE), batch_of(10)
    batch.weights.copy_(torch.tensor([1 / 7] * 7 + [0] * 3))
    model = copy.deepcopy(method.module)
    F.cross_entropy(model.classify(batch.images[:7]), GIVEN[:7]).backward()
    step(method, batch)
    assert_same_gradients(method.module, model)


@KERNELS
@pytest.mark.parametrize("name", METHODS)
def test_no_method_breaks_the_graph(name, kernels):
    torch.compiler.reset()
    method, batch = build(name, GIVEN, TRUE, kernels=kernels), batch_of(6, 4)
    batch = method.before(batch)
    forward, loss = (
        torch.compile(f, fullgraph=True, backend="aot_eager") for f in (method.module.train(), method.loss)
    )
    for number in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            method.start_step(number / 10)
            outputs = method.between(forward(batch), batch)
            value = loss(outputs, batch)["loss"]
            torch.testing.assert_close(value, method.loss(outputs, batch)["loss"])
            value.backward()


def test_strict_dat_without_verified_labels_rotates_the_resting_part():
    options = {"batch_size": 8, "clean_ratio": 0.25, "pretrained": False, "dat": {"strict": True}}
    method, rested = build("dat", np.arange(100) % 4, np.full(100, -1), **options), []
    for epoch in range(5):
        main, second = method.start_epoch(epoch, None)
        assert sorted([*main.ids, *second.ids]) == list(range(100))
        rested += second.ids.tolist()
    assert sorted(rested) == list(range(100))


def test_the_final_expert_is_fitted_on_samples_that_the_amateur_never_sees():
    true = np.arange(2000) % 4
    method = build("expertnet", np.random.default_rng(0).integers(4, size=2000), true)
    assert len(method.held_out) == 200
    assert not any(np.isin(stream.ids, method.held_out).any() for stream in method.start_epoch(0, None))
    swapped = F.one_hot(torch.tensor(true ^ 1)).float()  # an Amateur that always confuses two classes
    method.end_epoch(0, SimpleNamespace(device=CPU, logits=lambda ids: swapped[ids]))
    assert (method.predict_with_label(swapped, method.given).argmax(1).numpy() == true).mean() > 0.95


def test_missing_given_labels_are_drawn_from_the_confusion_matrix():
    true = np.arange(3000) % 3
    confusion = estimate_confusion(Labels(np.where(np.arange(3000) % 12 == 0, 2, true), true), 3)
    assert confusion.dense().numpy() == pytest.approx(np.array([[0.75, 0, 0.25], [0, 1, 0], [0, 0, 1]]), abs=0.002)
    drawn = confusion.draw(torch.tensor(true), torch.rand(3000))
    again = estimate_confusion(Labels(drawn.numpy(), true), 3)
    torch.testing.assert_close(again.dense(), confusion.dense(), atol=0.05, rtol=0)


def test_dat_beta_follows_the_noise_and_rises_with_memorisation():
    def beta_after(*phases):
        method, truth = build("dat", np.arange(100) % 4, np.full(100, -1)), torch.arange(100) % 4
        method.noise.clock.zero_()
        for progress, disagreeing in phases:
            method.start_step(progress)
            logits = F.one_hot((truth + (torch.arange(100) % 5 < disagreeing)) % 4) * 9.0
            method.noise.observe(logits, truth, torch.ones(100))
        method.start_step(1)
        return method.module.beta.item()

    assert beta_after((0.3, 0), (0.9, 0)) == 0
    assert beta_after((0.3, 2), (0.9, 2)) == pytest.approx(4 * 0.4 * 0.6, rel=1e-3)
    assert beta_after((0.3, 2), (0.9, 1)) == 10


def test_dat_terms_can_be_switched_off():
    outputs, batch = (torch.randn(10, 4), torch.randn(6, 4), torch.randn(4, 4), torch.randn(4, 4)), batch_of(6, 4)
    jsd, entropies, both = (
        build("dat", GIVEN, NONE, dat=own).loss(outputs, batch)["discrepancy"]
        for own in ({"entropy": 0}, {"jsd": 0}, {})
    )
    assert entropies == pytest.approx(
        sum(torch.distributions.Categorical(logits=z).entropy().mean() for z in outputs[2:])
    )
    assert jsd + entropies == pytest.approx(both)
