"""The fused ResNet against timm's own forward pass in float64."""

import copy

import pytest
import timm
import torch
from helpers import DEVICE, relative_error
from hypothesis import given
from hypothesis import strategies as st
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn

from fastnoisy.kernels.resnet.batch_norm import batch_norm
from fastnoisy.kernels.resnet.matmul import matmul
from fastnoisy.kernels.resnet.stem import pooled_batch_norm
from fastnoisy.models.fused_resnet import fused_features
from fastnoisy.models.resnet import can_fuse, folded_features
from fastnoisy.models.small_maps import convolve


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def randomised(module, spread=1.0):
    """Give the norms weights of both signs, so that no branch is switched off and the pool picks minima too."""
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.normal_(norm.weight, 0.3, spread)
            nn.init.normal_(norm.bias, 0, 0.3)
    return module.to(DEVICE)


def results(module, out, upstream, *inputs):
    grads = torch.autograd.grad(out, [*inputs, *module.parameters()], upstream.to(out.dtype))
    return [out, *grads, *module.buffers()]


def errors(actual, expected):
    return [relative_error(*pair) for pair in zip(actual, expected, strict=True)]


def nchw(x):
    return x.double().permute(0, 3, 1, 2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)], ids=str)
@pytest.mark.parametrize(("residual", "relu"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("shape", [(2, 1, 3, 16), (3, 13, 11, 48), (2, 5, 5, 256)], ids=str)
def test_batch_norm(shape, residual, relu, dtype, tolerance):
    norm = randomised(nn.BatchNorm2d(shape[3]))
    exact = copy.deepcopy(norm).double()
    inputs = [(torch.randn(shape, device=DEVICE) + 1).to(dtype).requires_grad_() for _ in range(1 + residual)]
    upstream = torch.randn(shape, device=DEVICE).to(dtype)
    expected = exact(nchw(inputs[0])) + (nchw(inputs[1]) if residual else 0)
    expected = (expected.relu() if relu else expected).permute(0, 2, 3, 1)
    out = batch_norm(inputs[0], norm, *inputs[1:], relu=relu)
    assert max(errors(results(norm, out, upstream, *inputs), results(exact, expected, upstream, *inputs))) < tolerance


@pytest.mark.parametrize("shape", [(2, 8, 8, 16), (3, 7, 10, 64), (5, 1, 1, 32)], ids=str)
def test_pooled_batch_norm(shape):
    norm = randomised(nn.BatchNorm2d(shape[3]))
    exact, x = copy.deepcopy(norm).double(), torch.randn(shape, device=DEVICE, requires_grad=True)
    expected = nn.functional.max_pool2d(exact(nchw(x)).relu(), 3, 2, 1).permute(0, 2, 3, 1)
    upstream = torch.randn_like(expected)
    actual = results(norm, pooled_batch_norm(x, norm), upstream, x)
    assert max(errors(actual, results(exact, expected, upstream, x))) < 1e-5


@pytest.mark.parametrize(("depth", "channels"), [(64, 256), (48, 16), (512, 128), (1024, 256)])
@pytest.mark.parametrize(
    ("stride", "pixels"), [(1, (3, 9, 11)), (2, (3, 9, 11)), (1, (4, 8, 8)), (2, (4, 8, 8))], ids=str
)
def test_matmul_in_half_precision(depth, channels, stride, pixels):
    """Half precision has tile shapes of its own, which the fp32 test of the whole network does not reach."""

    def values(*shape):
        return torch.randn(*shape, device=DEVICE).half()

    a, b, residual = values(*pixels, depth), values(channels, depth).T / 16, values(*pixels, channels)
    scale, shift, exact = values(channels).float(), values(channels).float(), a.double() @ b.double()
    closed = matmul(a, b, scale=scale, shift=shift, addend=residual, relu=True)
    assert relative_error(closed.out, (exact * scale + shift + residual).relu()) < 1e-3
    opened = matmul(a, b, moments=2)
    assert relative_error(opened.sums.sum(0), exact.sum((0, 1, 2))) < 1e-4
    assert relative_error(opened.squares.sum(0), exact.square().sum((0, 1, 2))) < 1e-4

    b, skipped, other = b.contiguous(), residual[:, ::stride, ::stride].contiguous(), values(channels, channels) / 16
    both = matmul(a, b, second=(residual, other), shift=shift).out
    assert relative_error(both, exact + residual.double() @ other.double() + shift) < 1e-3
    exact[:, ::stride, ::stride] += skipped
    exact *= closed.out > 0
    gated = matmul(a, b, addend=skipped, addend_stride=stride, gate=closed.bits, moments=1)
    assert relative_error(gated.out, exact) < 1e-3
    assert relative_error(gated.sums.sum(0), exact.sum((0, 1, 2))) < 1e-4


@pytest.mark.parametrize(
    ("block", "layers", "size"), [(Bottleneck, (2, 1, 1, 1), (37, 42)), (BasicBlock, (1, 1, 1, 1), (34, 40))]
)
def test_whole_network(block, layers, size):
    model = randomised(ResNet(block, layers, num_classes=0, channels=(16, 16, 32, 32)))
    exact, images = copy.deepcopy(model).double(), torch.randn(3, 3, *size, device=DEVICE)
    assert can_fuse(model)
    expected = exact.forward_features(images.double())
    upstream = torch.randn_like(expected)
    actual = results(model, fused_features(model, images), upstream)
    assert max(errors(actual, results(exact, expected, upstream))) < 5e-4


def test_the_folded_pass_of_a_cpu():
    model = randomised(ResNet(Bottleneck, (2, 1, 1, 1), num_classes=0, channels=(16, 16, 32, 32)), spread=0.1).cpu()
    images = torch.randn(8, 3, 67, 72).bfloat16().contiguous(memory_format=torch.channels_last)
    upstream = torch.randn(8, 128, 3, 3)

    def run(features, dtype):
        copied = copy.deepcopy(model).to(torch.promote_types(dtype, torch.float32))
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            out = features(copied, images.to(dtype))
        return results(copied, out, upstream)

    expected = run(ResNet.forward_features, torch.float64)
    assert max(errors(run(folded_features, torch.float64), expected)) < 1e-9
    ours, theirs = (sum(errors(run(f, torch.bfloat16), expected)) for f in (folded_features, ResNet.forward_features))
    assert ours < 1.2 * theirs


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet50", "resnet18", "resnext50_32x4d"])
def test_bf16_is_as_close_to_fp32_as_autocast_is(name):
    model = randomised(timm.create_model(name, num_classes=0), spread=0.1)
    images = torch.randn(24, 3, 136, 136, device=DEVICE).bfloat16().contiguous(memory_format=torch.channels_last)
    exact, stock = copy.deepcopy(model), copy.deepcopy(model)
    out = exact.forward_features(images.float())
    upstream = torch.randn_like(out)
    expected = results(exact, out, upstream)
    with torch.autocast("cuda", torch.bfloat16):
        out = stock.forward_features(images)
    theirs = torch.tensor(errors(results(stock, out, upstream), expected))
    ours = torch.tensor(errors(results(model, fused_features(model, images), upstream), expected))
    print(f"{name}: mean relative error {ours.mean():.4f} fused, {theirs.mean():.4f} autocast")
    assert ours.mean() < 1.1 * theirs.mean()
    assert (ours < 2 * theirs + 0.01).all()


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "resnet50": True,
        "resnet18": True,
        "resnext50_32x4d": True,
        "resnet50d": False,
        "seresnet18": False,
        "resnet50_gn": False,
        "resnetblur18": False,
        "test_vit": False,
    }.items(),
)
def test_only_plain_resnets_are_fused(name, expected):
    with torch.device("meta"):
        assert can_fuse(timm.create_model(name)) == expected


@given(
    sides=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    kernel=st.sampled_from([1, 3, 5]),
    stride=st.integers(1, 2),
    groups=st.integers(1, 2),
)
def test_convolution_of_small_maps(sides, kernel, stride, groups):
    conv = nn.Conv2d(4, 6, kernel, stride, kernel // 2, groups=groups, bias=False).double()
    x = torch.randn(3, 4, *sides, dtype=torch.float64, requires_grad=True)
    expected = conv(x)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(results(conv, convolve(x, conv), upstream, x), results(conv, expected, upstream, x))


def test_the_cpu_pass_of_a_basic_resnet_at_32_pixels():
    model = randomised(ResNet(BasicBlock, (1, 1, 2, 2), num_classes=0, channels=(16, 16, 32, 32))).cpu().double()
    exact, images = copy.deepcopy(model), torch.randn(8, 3, 32, 32, dtype=torch.float64)
    upstream = torch.randn(8, 32, 1, 1)
    expected = results(exact, exact.forward_features(images), upstream)
    assert max(errors(results(model, folded_features(model, images), upstream), expected)) < 1e-9
