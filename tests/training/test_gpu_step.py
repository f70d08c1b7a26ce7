"""What only a GPU can show of the step: its replay from one graph, held rows, and ZeRO's waits."""

import pytest
import torch
from helpers import DEVICE, TINY, metrics, relative_error, weights
from run_jobs import run

import fastnoisy
from fastnoisy.distributed.world import World
from fastnoisy.kernels import discrepancy_loss, expert_input, held_rows
from fastnoisy.loading.batches import Batch
from fastnoisy.methods import METHODS, find_method
from fastnoisy.settings import Settings
from fastnoisy.training.building import build_method
from fastnoisy.training.capture import capture
from fastnoisy.training.engines import choose_engine

pytestmark = pytest.mark.gpu
REPLAYABLE = [name for name in METHODS if vars(find_method(name)).get("replayable")]
SMALL = TINY | {"batch_size": 8, "epochs": 3, "optimizer": "sgd", "lr": 0.01, "loader": "torchvision", "log_every": 1}
CASES = [{"method": name} for name in REPLAYABLE] + [
    {"optimizer": "adamw", "lr": 1e-4, "accumulation": 2, "progressive": True, "image_size": 32},
    {"model": "dat_cnn", "image_size": 32},  # it has dropout
]


@pytest.fixture(autouse=True)
def repeatable_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_replayed_and_resumed_run_gives_the_eager_one(data, tmp_path, case):
    job = SMALL | case | {"data": data}
    run(job | {"run": tmp_path / "eager", "cuda_graphs": "off"})
    run(job | {"run": tmp_path / "replayed", "cuda_graphs": "on", "signal": 12})
    assert run(job | {"run": tmp_path / "replayed", "cuda_graphs": "on"})["replayed"]
    torch.testing.assert_close(weights(tmp_path / "replayed"), weights(tmp_path / "eager"), rtol=1e-2, atol=2e-3)
    losses = [[line.get("loss") for line in metrics(tmp_path / name)] for name in ("replayed", "eager")]
    assert any(losses[0])
    assert losses[0] == pytest.approx(losses[1], rel=1e-2, abs=1e-3)


def test_the_fused_resnet_is_replayed_by_default_and_learns(data, tmp_path):
    options = {"method": "ce", "model": "resnet18", "pretrained": False, "image_size": 64, "batch_size": 3}
    summary = fastnoisy.train(data, tmp_path, epochs=10, **options)
    assert summary["fused"]
    assert summary["replayed"]
    assert fastnoisy.eval(tmp_path)["accuracy"] > 0.5


def test_work_goes_on_after_cuda_breaks_off_a_capture():
    stream, total = torch.cuda.current_stream(), torch.zeros(4, device=DEVICE)
    with pytest.raises(RuntimeError):
        capture(lambda: torch.cuda.current_stream().synchronize(), DEVICE)
    assert torch.cuda.current_stream() == stream
    assert torch.rand(4, device=DEVICE).isfinite().all()
    capture(lambda: total.add_(1), DEVICE)()
    assert total.tolist() == [1] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_held_rows_pass_their_check(monkeypatch, dtype):
    verdicts, agree = [], held_rows.agree
    monkeypatch.setattr(held_rows, "_holding_wins", {})
    monkeypatch.setattr(held_rows, "agree", lambda *arguments: verdicts.append(agree(*arguments)) or verdicts[-1])
    a, b = (torch.randn(1024, 21_841, device=DEVICE, dtype=dtype, requires_grad=True) for _ in range(2))
    labels, upstream = torch.arange(1024, device=DEVICE), torch.randn(1024, 2 * 21_841, device=DEVICE, dtype=dtype)
    results = []
    for backend in ("triton", "torch"):
        outputs = discrepancy_loss(a, b, backend), expert_input(b, labels, backend)
        results.append([*outputs, *torch.autograd.grad(outputs, (a, b), (None, upstream))])
    assert verdicts == [True] * 3
    assert max(relative_error(*pair) for pair in zip(*results, strict=True)) < 2e-2


@pytest.mark.parametrize("zero_stage", [1, 2])
def test_zero_never_waits_for_the_device(zero_stage):
    pytest.importorskip("deepspeed")
    world = World(DEVICE)
    method = build_method(Settings(**TINY | {"method": "ce", "zero_stage": zero_stage}), 4, world, pretrained=False)
    engine = choose_engine("deepspeed", world)(method.module, method.settings, world)
    batch = Batch(torch.randn(2, 3, 16, 16, device=DEVICE), torch.arange(2), torch.ones(2), (2,))
    before = method.module.head.weight.detach().clone()
    try:
        for step in range(5):
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            engine.train_pass(batch, lambda outputs: outputs[0].square().mean(), ends_step=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        engine.close()
    assert not torch.equal(method.module.head.weight, before)
