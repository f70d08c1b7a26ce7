"""The loss kernels and their references against float64 transcriptions of the definitions."""

import pytest
import torch
from helpers import DEVICE, relative_error
from hypothesis import given
from hypothesis import strategies as st

from fastnoisy import FastnoisyError
from fastnoisy.kernels import discrepancy_loss, dispatch, expert_input
from fastnoisy.kernels.expert import expert_layer
from fastnoisy.kernels.held_rows import agree

BACKENDS = pytest.mark.parametrize("backend", ["triton", "torch"])
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 1.5e-2}
DTYPES = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
SHAPES = pytest.mark.parametrize(
    "shape", [(1, 2), (256, 14), (301, 14), (3, 2048), (9, 2049), (3, 21_841), (2, 100_000)], ids=str
)


def equation_9(a, b):
    p, q = a.softmax(1), b.softmax(1)
    m = (p + q) / 2
    jsd = ((p * (p / m).log()).sum(1) + (q * (q / m).log()).sum(1)) / 2
    return jsd - (p * p.log()).sum(1) - (q * q.log()).sum(1)


def logits(*shape, dtype=torch.float32):
    return (2 * torch.randn(*shape, device=DEVICE)).to(dtype).requires_grad_()


def exact(tensor):
    return tensor.detach().double().requires_grad_()


@BACKENDS
@DTYPES
@SHAPES
def test_discrepancy_matches_float64(backend, dtype, shape):
    a, b = logits(*shape, dtype=dtype), logits(*shape, dtype=dtype)
    a64, b64 = exact(a), exact(b)
    loss, expected = discrepancy_loss(a, b, backend), equation_9(a64, b64).mean()
    upstream = -300.0  # large, so that fp16 gradients of 100,000 classes do not underflow
    grads = torch.autograd.grad(loss * upstream, (a, b))
    assert loss.dtype == torch.float32
    assert relative_error(loss, expected) < 1e-5
    for grad, wanted in zip(grads, torch.autograd.grad(expected * upstream, (a64, b64)), strict=True):
        assert grad.dtype == dtype
        assert relative_error(grad, wanted) < TOLERANCE[dtype]


@BACKENDS
@DTYPES
@SHAPES
def test_expert_input_matches_float64(backend, dtype, shape):
    z, labels = logits(*shape, dtype=dtype), torch.randint(shape[1], shape[:1], device=DEVICE)
    z64, out = exact(z), expert_input(z, labels, backend)
    upstream = torch.randn_like(out) * 30
    assert out.dtype == dtype
    assert relative_error(out[:, : shape[1]], z64.softmax(1)) < TOLERANCE[dtype]
    assert torch.equal(out[:, shape[1] :].long(), torch.nn.functional.one_hot(labels, shape[1]))
    wanted = torch.autograd.grad(z64.softmax(1), z64, upstream[:, : shape[1]].double())[0]
    assert relative_error(torch.autograd.grad(out, z, upstream)[0], wanted) < 2 * TOLERANCE[dtype]


@given(rows=st.integers(1, 40), classes=st.sampled_from([2, 7, 33]), step=st.integers(1, 3), seed=st.integers(0, 99))
def test_strided_inputs_and_row_weights(rows, classes, step, seed):
    torch.manual_seed(seed)
    wide, tall = logits(rows, classes * step), logits(classes, rows)
    weights = torch.rand(rows * 2, device=DEVICE)[::2]
    labels = torch.randint(classes, (rows, 2), device=DEVICE)[:, 0]
    loss = discrepancy_loss(wide[:, ::step], tall.T, "triton", weights=weights)
    expected = (equation_9(wide[:, ::step].double(), tall.T.double()) * weights).sum()
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(*(torch.autograd.grad(value, (wide, tall)) for value in (loss, expected)))
    torch.testing.assert_close(*(expert_input(tall.T, labels, backend) for backend in ("triton", "torch")))


@BACKENDS
@DTYPES
@pytest.mark.parametrize("classes", [14, 2049])
def test_huge_logits_stay_finite(backend, dtype, classes):
    a = torch.full((2, classes), -1e4, device=DEVICE, dtype=dtype)
    b = a.clone()
    a[:, 0] = b[0, 0] = b[1, 1] = 1e4
    loss = discrepancy_loss(a.requires_grad_(), b.requires_grad_(), backend)
    assert loss.item() == pytest.approx(0.6931472 / 2, abs=1e-5)  # one row agrees, and one has the largest JSD
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, (a, b)))
    assert expert_input(a, torch.zeros(2, dtype=torch.long, device=DEVICE), backend)[:, 0].tolist() == [1, 1]


@BACKENDS
@pytest.mark.parametrize("classes", [14, 2049])
def test_masked_classes_count_as_absent(backend, classes):
    a, b = logits(4, 5), logits(4, 5)
    padded = [torch.nn.functional.pad(z, (classes - 5, 0), value=-torch.inf) for z in (a, b)]
    loss, expected = discrepancy_loss(*padded, backend), equation_9(a, b).mean()
    assert not torch.autograd.grad(loss, padded[0], retain_graph=True)[0][:, :-5].any()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, (a, b)) for value in (loss, expected)))
    out = expert_input(padded[0], torch.zeros(4, dtype=torch.long, device=DEVICE), backend)
    torch.testing.assert_close(out[:, classes - 5 : classes], a.softmax(1))


@BACKENDS
def test_nan_is_not_hidden(backend):
    a = logits(2, 5).detach()
    a[1, 3] = torch.nan
    assert discrepancy_loss(a, logits(2, 5), backend).isnan()


@BACKENDS
@pytest.mark.parametrize("classes", [3, 2049])
def test_labels_out_of_range_give_zeros(backend, classes):
    z = logits(6, classes)
    out = expert_input(z, torch.tensor([-1, classes, -classes, 2**32 + 1, -(2**63), 2**63 - 1], device=DEVICE), backend)
    assert not out[:, classes:].any()
    torch.testing.assert_close(out[:, :classes], z.softmax(1))


@BACKENDS
def test_empty_batch(backend):
    z = logits(0, 5)
    loss = discrepancy_loss(z, z, backend)
    assert loss.item() == 0
    assert torch.autograd.grad(loss, z)[0].shape == (0, 5)
    assert expert_input(z, torch.zeros(0, dtype=torch.long, device=DEVICE), backend).shape == (0, 10)


@pytest.mark.parametrize(("rows", "classes", "width"), [(1, 2, 5), (300, 14, 128), (70, 32, 20), (3, 33, 8)])
def test_fused_first_layer(rows, classes, width):
    layer, z = torch.nn.Linear(2 * classes, width, device=DEVICE), logits(rows, classes).detach()
    labels, upstream = torch.randint(-2, classes + 2, (rows,), device=DEVICE), torch.randn(rows, width, device=DEVICE)
    results = []
    for backend in ("triton", "torch"):
        out = expert_layer(z, labels, layer, backend)
        results.append([out, *torch.autograd.grad(out, list(layer.parameters()), upstream)])
    assert max(relative_error(*pair) for pair in zip(*results, strict=True)) < 1e-5


def both_kernels(a, b, labels):
    return discrepancy_loss(a, b, "triton") + expert_input(a, labels, "triton").square().sum()


def test_kernels_compile_into_one_graph():
    a, b, labels = logits(9, 14), logits(9, 14), torch.arange(9, device=DEVICE)
    backend = "inductor" if DEVICE.type == "cuda" else "aot_eager"
    losses = [f(a, b, labels) for f in (torch.compile(both_kernels, fullgraph=True, backend=backend), both_kernels)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, (a, b)) for loss in losses))


def test_operators_pass_opcheck():
    from fastnoisy.kernels.discrepancy_triton import discrepancy
    from fastnoisy.kernels.expert_triton import softmax_one_hot

    reports = [
        torch.library.opcheck(discrepancy, (logits(5, 7), logits(5, 7), None)),
        torch.library.opcheck(softmax_one_hot, (logits(5, 7), torch.arange(5, device=DEVICE))),
    ]
    assert {result for report in reports for result in report.values()} == {"SUCCESS"}


@pytest.mark.gpu
def test_kernels_never_wait_for_the_device():
    a, b, labels = logits(9, 14), logits(9, 14), torch.arange(9, device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        both_kernels(a, b, labels).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert a.grad.isfinite().all()


def test_mistakes_are_named(monkeypatch):
    z = torch.zeros(2, 3)
    with pytest.raises(FastnoisyError, match="differ"):
        discrepancy_loss(z, torch.zeros(2, 4))
    with pytest.raises(FastnoisyError, match="Did you mean 'triton'"):
        discrepancy_loss(z, z, "Triton")
    with pytest.raises(FastnoisyError, match="labels need shape"):
        expert_input(z, torch.zeros(3, dtype=torch.long))
    with pytest.raises(FastnoisyError, match="integers"):
        expert_input(z, torch.zeros(2))
    monkeypatch.setattr(dispatch, "INTERPRETED", False)
    with pytest.raises(FastnoisyError, match="need a CUDA device"):
        discrepancy_loss(z, z, "triton")


@pytest.mark.parametrize(("written", "expected"), [(slice(4), True), (slice(3), False)])
def test_held_rows_must_write_what_walked_rows_do(written, expected):
    out = torch.empty(4)
    assert agree(lambda: out.fill_(1), lambda: out[written].fill_(1), [out]) == expected
    assert not agree(lambda: out.fill_(1), lambda: out.fill_(1.01), [out])
