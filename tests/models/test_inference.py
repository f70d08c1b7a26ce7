"""The inference pass against timm's plain pass."""

import copy
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import relative_error
from hypothesis import given
from hypothesis import strategies as st
from inference_models import FOLDED, PLAIN, build, images

from fastnoisy.models.backbone import Backbone
from fastnoisy.models.inference import InferencePass, layers, streams
from fastnoisy.models.inference.resnet import FoldedResNet, max_pool
from fastnoisy.models.inference.vit import attend_by_products

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.03}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", FOLDED | PLAIN)
def test_features_are_timms(name, dtype, capsys):
    net = build(name)
    network = InferencePass(net, dtype)
    for batch in (images(5), images(1)):
        features = network(batch.to(dtype))
        assert features.dtype == torch.float32
        assert relative_error(features, net(batch)) < TOLERANCE[dtype]
    assert network.backend == (layers.backends_for(batch.device, dtype)[0] if name in FOLDED else None)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", FOLDED)
def test_features_are_timms_without_fused_operators(name, monkeypatch):
    monkeypatch.setattr("fastnoisy.models.inference.backends_for", lambda *_: ["PyTorch"])
    net, batch = build(name), images(3)
    network = InferencePass(net, torch.float32)
    assert relative_error(network(batch), net(batch)) < TOLERANCE[torch.float32]
    assert network.backend == "PyTorch"


@pytest.mark.parametrize("name", ["bottleneck", "dinov2", "squeezed"])
def test_it_is_a_snapshot_and_changes_nothing(name):
    net, batch = build(name), images(3)
    expected, pixels = net(batch), batch.clone()
    network = InferencePass(net.train(), torch.float32)
    for tensor in net.state_dict().values():
        tensor.add_(1)
    state, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    features = network(batch)
    assert relative_error(features, expected) < TOLERANCE[torch.float32]
    assert not features.requires_grad
    assert all(module.training for module in net.modules())
    assert all(torch.equal(tensor, state[key]) for key, tensor in net.state_dict().items())
    assert torch.equal(batch, pixels)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("name", ["basic", "dinov2"])
def test_a_sample_does_not_depend_on_its_batch(name, threads, monkeypatch):
    monkeypatch.setattr(streams, "_PIXELS", 2 * 32 * 32)
    network, batch, before = InferencePass(build(name), torch.float32), images(7), torch.get_num_threads()
    alone = torch.cat([network(image) for image in batch.split(1)])
    torch.set_num_threads(threads)
    try:
        assert relative_error(network(batch), alone) < TOLERANCE[torch.float32]
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


def test_a_backbone_takes_any_size_that_its_model_takes():
    backbone = Backbone("resnet10t", pretrained=False, image_size=32).eval()
    backbone.net = build("bottleneck")
    network = backbone.inference(torch.float32)
    for side in (32, 8, 45):
        batch = images(2, side)
        assert relative_error(network(batch), backbone(batch)) < TOLERANCE[torch.float32]


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from(list(TOLERANCE)))
def test_max_pool(height, width, dtype):
    x = torch.randn(2, height, width, 16).permute(0, 3, 1, 2).relu().to(dtype)
    assert torch.equal(max_pool(x), torch.nn.functional.max_pool2d(x, 3, 2, 1))


@given(st.integers(1, 9), st.integers(-300, 300))
def test_attention_with_scores_of_any_size(tokens, offset):
    queries, keys, values = torch.randn(3, 2, tokens, 8)
    queries[0, 0, 0], keys[0, :, 0] = offset, 1
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, scale=math.log(2))
    assert relative_error(attend_by_products(queries, keys, values), expected) < 1e-4


@pytest.mark.parametrize(("fault", "message"), [(lambda x: -x, "are off by"), (lambda x: x.view(7), "is invalid")])
def test_a_faulty_pass_gives_way_to_the_plain_one(fault, message, monkeypatch, capsys):
    right = FoldedResNet.__call__
    monkeypatch.setattr(FoldedResNet, "__call__", lambda self, batch: fault(right(self, batch)))
    net, batch = build("basic"), images(3)
    network = InferencePass(net, torch.float32)
    assert relative_error(network(batch), net(batch)) < TOLERANCE[torch.float32]
    assert network.backend is None
    assert message in capsys.readouterr().err


def test_a_diverged_model_stays_visible():
    net = build("basic")
    net.layer2[0].bn1.running_var.fill_(torch.nan)
    assert InferencePass(net, torch.float32)(images(2)).isnan().all()


@pytest.mark.parametrize("name", ["basic", "squeezed"])
def test_its_memory_is_freed_without_the_garbage_collector(name):
    network = InferencePass(build(name), torch.float32)
    network(images(1))
    alive = weakref.ref(network)
    del network
    assert alive() is None
