"""The inference pass on a GPU: cuDNN's fused convolutions, and the CUDA graph."""

import threading

import pytest
import torch
from helpers import DEVICE, relative_error
from inference_models import FOLDED, build, images

from fastnoisy.models.backbone import Backbone
from fastnoisy.models.inference import InferencePass
from fastnoisy.models.inference.replay import CAPTURE_AT, Replayed

pytestmark = pytest.mark.gpu
TOLERANCE = {torch.float32: 0.005, torch.bfloat16: 0.03}  # fp32 convolutions use TF32


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", FOLDED)
def test_features_are_timms_before_and_after_the_capture(name, dtype, capsys):
    net = build(name).to(DEVICE)
    network = InferencePass(net, dtype)
    batches = [images(count).to(DEVICE) for count in [8] * (CAPTURE_AT + 2) + [3, 8]]
    features = [network(batch) for batch in batches]  # all kept, so that a replay which overwrites one is seen
    for batch, found in zip(batches, features, strict=True):
        assert relative_error(found, net(batch)) < TOLERANCE[dtype]
    assert network.backend == "cuDNN"
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "vit_small_patch14_dinov2"])
def test_full_size_models_pass_their_checks(name, capsys):
    backbone = Backbone(name, pretrained=False, image_size=224).to(DEVICE).eval()
    network, batch = backbone.inference(torch.bfloat16), images(32, 224).to(DEVICE, torch.bfloat16)
    for _ in range(CAPTURE_AT):
        network(batch)
    assert relative_error(network(batch), backbone(batch)) < TOLERANCE[torch.bfloat16]
    assert network.backend == "cuDNN"
    assert not capsys.readouterr().err


def test_a_loader_may_use_the_gpu_during_the_capture():
    def network(batch):
        loader = threading.Thread(target=lambda: torch.ones(2**20).to(DEVICE).sum().item())
        loader.start()
        loader.join()
        return batch.mean((2, 3))

    replayed, batch = Replayed(network), images(4).to(DEVICE)
    for _ in range(CAPTURE_AT):
        replayed(batch)
    assert replayed.graph is not None
    assert torch.equal(replayed(2 * batch), network(2 * batch))


def test_a_graph_that_replays_wrongly_is_not_used(capsys):
    def network(batch):
        return batch.mean((2, 3)) + torch.cuda.is_current_stream_capturing()

    replayed, batch = Replayed(network), images(4).to(DEVICE)
    for _ in range(CAPTURE_AT + 1):
        assert torch.equal(replayed(batch), network(batch))
    assert replayed.graph is None
    assert "The CUDA graph failed its check" in capsys.readouterr().err
