"""The replayed step on a stand-in for a CUDA graph, which has the same blindness.

It repeats the recorded operations on the same memory with the same Python values, and runs none of the step's Python.
"""

import pytest
import torch
from helpers import TINY, metrics, weights
from run_jobs import run
from torch.utils._pytree import tree_leaves

import fastnoisy
from fastnoisy.distributed.world import World
from fastnoisy.methods import METHODS
from fastnoisy.methods.ce import CrossEntropy
from fastnoisy.settings import Settings
from fastnoisy.training import hardware, job, replayed_step
from fastnoisy.training.building import build_method
from fastnoisy.training.capture import NoReadsBack

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu_step.py has the real graph")
pytest.importorskip("micro_model")
MICRO = TINY | {"model": "micro_cnn", "image_size": 8, "batch_size": 10, "epochs": 3, "log_every": 2}


class Recording(NoReadsBack):
    replays = 0

    def __init__(self, device):
        super().__init__(device)
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for place, argument in enumerate(func._schema.arguments[: len(args)]):
            is_statistic = argument.name.startswith("running_")  # BatchNorm's schema does not say that it writes them
            if is_statistic or (argument.alias_info and argument.alias_info.is_write):
                self.overwritten += [(x.data, x.clone()) for x in tree_leaves(args[place]) if x is not None]
        out = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace != "profiler" and not func.is_view:
            self.operations.append((func, args, kwargs, out))
        return out

    def undo(self):
        """A capture runs nothing."""
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    @torch.no_grad()
    def replay(self):
        Recording.replays += 1
        for func, args, kwargs, out in self.operations:
            for old, new in zip(tree_leaves(out), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def capture(work, device):
    try:
        with Recording(device) as recording:
            work()
    finally:
        recording.undo()
    return recording.replay


@pytest.fixture
def replaying(monkeypatch):
    """Return a function after which runs replay their steps."""

    def accelerate(*arguments):
        acceleration = hardware.accelerate(*arguments)
        acceleration.replayed = True
        return acceleration

    def start():
        Recording.replays = 0
        monkeypatch.setattr(job, "accelerate", accelerate)
        monkeypatch.setattr(replayed_step, "capture", capture)

    return start


def assert_same_runs(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=1e-4, atol=1e-5)
    losses = [{line["step"]: line.get("loss") for line in metrics(folder)} for folder in (first, second)]
    assert any(losses[0].values())
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


CASES = [{"method": method, "optimizer": "sgd"} for method in METHODS]
CASES += [
    {"method": "ce", "optimizer": "sgd", "accumulation": 2, "progressive": True, "image_size": 32},
    {"method": "dat", "optimizer": "adamw", "model": "small_cnn", "lr": 1e-4},
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case.values())))
def test_replays_give_the_eager_run(data, tmp_path, replaying, case):
    fastnoisy.train(data, tmp_path / "eager", **MICRO | case)
    replaying()
    summary = fastnoisy.train(data, tmp_path / "replayed", **MICRO | case)
    assert summary["replayed"]
    assert Recording.replays >= summary["steps"] - summary["epochs"] > 0
    assert_same_runs(tmp_path / "replayed", tmp_path / "eager")


def test_a_replayed_run_resumes_in_mid_epoch(data, tmp_path, replaying):
    job = MICRO | {"data": data, "method": "expertnet", "optimizer": "sgd", "log_every": 1}
    run(job | {"run": tmp_path / "eager"})
    replaying()
    run(job | {"run": tmp_path / "replayed", "signal": 4})
    assert run(job | {"run": tmp_path / "replayed"})["replayed"]
    assert_same_runs(tmp_path / "replayed", tmp_path / "eager")


class BakesASchedule(CrossEntropy):
    def start_step(self, progress):
        self.gain = progress

    def loss(self, outputs, batch):
        return {"loss": self.gain * super().loss(outputs, batch)["loss"]}


class ReadsBack(CrossEntropy):
    def between(self, outputs, batch):
        return (outputs[0] / max(outputs[0].detach().max().item(), 1),)


class Diverges(CrossEntropy):
    def start_step(self, progress):
        self.poison.fill_(torch.nan if progress > 0.2 else 1)

    def prepare(self, labels, services):
        super().prepare(labels, services)
        self.poison, Diverges.network = torch.ones(()), self.module

    def between(self, outputs, batch):
        return (outputs[0] * self.poison,)


@pytest.mark.parametrize(("method", "reason"), [("BakesASchedule", "differ"), ("ReadsBack", "reads a value back")])
def test_a_step_that_a_graph_gets_wrong_leaves_no_trace(data, tmp_path, replaying, capsys, method, reason):
    options = MICRO | {"method": f"{__name__}:{method}"}
    fastnoisy.train(data, tmp_path / "eager", **options)
    replaying()
    assert not fastnoisy.train(data, tmp_path / "fallen", **options)["replayed"]
    assert reason in " ".join(capsys.readouterr().err.split())
    torch.testing.assert_close(weights(tmp_path / "fallen"), weights(tmp_path / "eager"), rtol=0, atol=0)


def test_the_guard_works_in_a_replay(data, tmp_path, replaying):
    replaying()
    with pytest.raises(fastnoisy.FastnoisyError, match="diverged"):
        fastnoisy.train(data, tmp_path, **MICRO | {"method": f"{__name__}:Diverges", "log_every": 50})
    assert Recording.replays > 3
    assert all(parameter.isfinite().all() for parameter in Diverges.network.parameters())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"method": f"{__name__}:BakesASchedule"}, False),
        ({"optimizer": "rmsprop"}, False),
        ({"batch_size": 256, "image_size": 224}, False),
    ],
    ids=str,
)
def test_only_small_steps_of_methods_that_say_so_are_replayed(options, expected):
    settings = Settings(**MICRO | {"method": "ce"} | options)
    method = build_method(settings, 4, World(torch.device("cpu")), pretrained=False)
    assert hardware._has_small_fixed_step(method) == expected
