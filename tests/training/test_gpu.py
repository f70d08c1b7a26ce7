"""What only a GPU can show: graphs, streams, GPU decoders, and whole runs on the defaults."""

import copy

import numpy as np
import pytest
import torch
from helpers import DEVICE, TINY, metrics, relative_error, weights

import fastnoisy
from fastnoisy.methods import METHODS

pytestmark = pytest.mark.gpu
pytest.importorskip("annotated_types")
RESNET = {
    "method": "dat",
    "model": "resnet50",
    "pretrained": False,
    "image_size": 64,
    "batch_size": 16,
    "epochs": 3,
    "lr": 1e-3,
}


@pytest.mark.parametrize("fused", [True, False])
def test_graph_replays_what_eager_computes(fused):
    from fastnoisy.models.backbone import Backbone

    eager = Backbone("resnet26", pretrained=False, image_size=64).to(DEVICE)
    for norm in eager.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(norm.weight, 0.5)
    eager.fused = fused
    graphed = copy.deepcopy(eager)
    graphed.graphed = True
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for size in (64, 64, 48):  # the gradients accumulate, and the last size needs another graph
            images = torch.randn(16, 3, size, size, device=DEVICE).to(torch.bfloat16, memory_format=torch.channels_last)
            upstream = torch.randn(16, eager.features, device=DEVICE)
            for backbone in (eager, graphed):
                backbone(images).backward(upstream)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict())
    assert (
        max(relative_error(a.grad, b.grad) for a, b in zip(graphed.parameters(), eager.parameters(), strict=True))
        < 1e-3
    )


@pytest.mark.parametrize("name", ["nvjpeg", "nvimgcodec", "dali"])
def test_gpu_decoder_agrees_with_torchvision(data, name):
    from fastnoisy.distributed.world import World
    from fastnoisy.loading.batches import Stream
    from fastnoisy.loading.decoder import Pixels
    from fastnoisy.loading.loader import Loader, choose_decoder, obstacle
    from fastnoisy.loading.order import training_plans
    from fastnoisy.settings import Settings
    from fastnoisy.shards.dataset import Dataset

    if reason := obstacle(name, DEVICE):
        pytest.skip(reason)
    dataset, pixels = Dataset(data), Pixels((0,) * 3, (1 / 255,) * 3, torch.float32, DEVICE)
    plans = list(training_plans(dataset, [Stream(np.arange(len(dataset)), 8)], Settings(), 0, 32, World(DEVICE)))
    loaders = [Loader(dataset, pixels, choose_decoder(decoder, DEVICE)) for decoder in (name, "torchvision")]
    ours, reference = (torch.cat([batch.images for batch in loader.batches(plans)]) for loader in loaders)
    assert loaders[0].decoder.name == name
    assert (ours - reference).abs().mean((1, 2, 3)).max() < 3


@pytest.mark.parametrize("method", list(METHODS))
def test_fused_run_learns_and_its_steps_never_wait(data, tmp_path, monkeypatch, method):
    from fastnoisy.training.trainer import Trainer

    step = Trainer._step

    def watched(self, batches, *arguments):
        ready = [next(batches) for _ in range(self.settings.accumulation)]
        # The debug mode covers all threads, so let the loader's finish. The first step of a size captures its graph.
        self._evaluator.loader._thread.submit(int).result()
        graph = self.method.module.backbone._graph
        torch.cuda.set_sync_debug_mode(2 if graph and graph.input.shape == ready[0].images.shape else 0)
        try:
            step(self, iter(ready), *arguments)
        finally:
            torch.cuda.set_sync_debug_mode(0)

    monkeypatch.setattr(Trainer, "_step", watched)
    options = RESNET | {"epochs": 10, "progressive": method == "dat", "accumulation": 1 + (method == "ce")}
    summary = fastnoisy.train(data, tmp_path, kernels="triton", **options | {"method": method})
    assert summary["fused"]
    assert summary["graphed"]
    assert summary["cached"]
    assert fastnoisy.eval(tmp_path)["accuracy"] > 0.8


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_deepspeed_gives_the_updates_of_torch(data, tmp_path, zero_stage):
    pytest.importorskip("deepspeed")
    options = TINY | {"optimizer": "sgd", "method": "expertnet", "cuda_graphs": "on" if zero_stage < 3 else "off"}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fastnoisy.train(data, tmp_path / "torch", engine="torch", **(options | {"cuda_graphs": "off"}))
        fastnoisy.train(data, tmp_path / "zero", engine="deepspeed", zero_stage=zero_stage, **options)
    torch.testing.assert_close(weights(tmp_path / "zero"), weights(tmp_path / "torch"), rtol=1e-2, atol=2e-3)


def test_deepspeed_trains_and_resumes_the_fused_resnet(data, tmp_path):
    pytest.importorskip("deepspeed")
    from run_jobs import stopped_after

    options = RESNET | {"epochs": 10, "engine": "deepspeed", "kernels": "triton"}
    with stopped_after(1):
        fastnoisy.train(data, tmp_path, **options)
    assert fastnoisy.train(data, tmp_path, **options)["graphed"]
    assert [line["resumed_from_step"] for line in metrics(tmp_path) if "resumed_from_step" in line] == [5]
    assert fastnoisy.eval(tmp_path)["accuracy"] > 0.8


@pytest.mark.parametrize("options", [{"accumulation": 2}, {"cuda_graphs": "on"}], ids=str)
def test_compiled_run_learns(data, tmp_path, options):
    options = TINY | {"epochs": 8, "precision": "auto", "compile": "on"} | options
    assert fastnoisy.train(data, tmp_path, **options)["compiled"]
    assert fastnoisy.eval(tmp_path)["accuracy"] > 0.8


def test_the_probe_the_audit_and_predictions(data, tmp_path, pretrained_model):
    fastnoisy.train(
        data,
        tmp_path / "run",
        **TINY | {"method": "auto", "model": pretrained_model, "teacher": pretrained_model, "pretrained": True},
    )
    assert fastnoisy.audit(data, tmp_path / "audit", model=pretrained_model)["flagged"] > 5
    assert len(fastnoisy.predict(tmp_path / "run", data)) == 104
    assert fastnoisy.compare(tmp_path / "run", out=tmp_path / "page.html")["rows"][0]["best"]["mean"] > 0.8
    assert fastnoisy.doctor(data)["ok"]


def test_every_installed_decoder_passes_its_trial_and_the_fastest_trains(data, tmp_path):
    summary = fastnoisy.train(data, tmp_path, cache="off", kernels="triton", **RESNET | {"epochs": 10})
    rates = {name: trial.get("images_per_second") for name, trial in summary["decoder_trials"].items()}
    assert all(rates.values()), summary["decoder_trials"]
    assert summary["loader"] == max(rates, key=rates.get)
    assert fastnoisy.eval(tmp_path)["accuracy"] > 0.8
