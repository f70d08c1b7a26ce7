"""Real ranks under torchrun: the engines give the same updates, and any of them resumes any other's checkpoint."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, metrics, python, weights
from run_jobs import run

import fastnoisy

pytestmark = pytest.mark.skipif(torch.cuda.device_count() in (1, 2), reason="needs 3 GPUs, or none")
ENGINES = {"ddp": {"engine": "torch"}} | {f"zero{n}": {"engine": "deepspeed", "zero_stage": n} for n in (1, 2, 3)}
CASES = {
    "dat": TINY | {"method": "dat", "optimizer": "adamw", "lr": 1e-3, "accumulation": 2},
    "expertnet": TINY | {"method": "expertnet", "optimizer": "sgd", "expertnet": {"holdout": 0.2}},
}


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")

    def job(name, case, engine, **more):
        return {"data": str(data), "run": str(folder / f"{case}-{name}"), **CASES[case], **ENGINES[engine], **more}

    def launch(ranks, jobs):
        return json.loads(python(ROOT / "tests/run_jobs.py", json.dumps(jobs), ranks=ranks).stdout)

    moving = {"frozen": True, "epochs": 4}
    jobs = [job(engine, case, engine) for case in CASES for engine in ENGINES]
    jobs += [job(f"{engine}-resumed", "dat", engine, stop=stop) for engine in ENGINES for stop in (1, None)]
    launch(2, jobs + [job("moved", case, "zero1", stop=1, **moving) for case in CASES])
    jobs = [
        job("moved", case, engine, stop=stop, **moving) for case in CASES for engine, stop in (("zero3", 2), ("ddp", 3))
    ]
    score = launch(3, [*jobs, {"command": "eval", "run": str(folder / "expertnet-ddp")}])[-1]
    for case in CASES:
        run(job("moved", case, "zero2", **moving))
        run(job("alone", case, "ddp", **moving) | {"accumulation": 1})
    return folder, score


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3"])
def test_zero_gives_the_updates_of_ddp(runs, case, engine):
    torch.testing.assert_close(
        weights(runs[0] / f"{case}-{engine}"), weights(runs[0] / f"{case}-ddp"), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_resuming_on_two_ranks_is_exact(runs, engine):
    resumed = runs[0] / f"dat-{engine}-resumed"
    assert any("resumed_from_step" in line for line in metrics(resumed))
    torch.testing.assert_close(weights(resumed), weights(runs[0] / f"dat-{engine}"), rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_a_run_moves_between_engines_and_rank_counts(runs, case):
    """2 ranks of ZeRO-1, 3 of ZeRO-3, 3 of DDP and 1 of ZeRO-2. The batch of 16 does not divide by 3."""
    moved, alone = (runs[0] / f"{case}-{name}" for name in ("moved", "alone"))
    assert sum("resumed_from_step" in line for line in metrics(moved)) == 3
    torch.testing.assert_close(weights(moved), weights(alone), rtol=1e-3, atol=1e-4)
    losses = [[line["loss"] for line in metrics(folder) if "loss" in line] for folder in (moved, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_evaluation_on_three_ranks_equals_that_on_one(runs):
    assert runs[1] == fastnoisy.eval(runs[0] / "expertnet-ddp")


def test_launcher(data, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    flags = ["--recipe", "demo", "--epochs", "1", "--engine", "deepspeed", "--loader", "dali"]
    subprocess.check_call(
        [ROOT / "launchers/torchrun.sh", data, tmp_path, *flags], env=os.environ | {"PATH": path, "NPROC": "2"}
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [summary[name] for name in ("ranks", "engine", "loader", "steps")] == [2, "deepspeed", "dali", 2]


def test_a_mistake_under_torchrun_is_reported_once(data, tmp_path):
    (tmp_path / "model.safetensors").write_text("someone else's")
    done = python("-m", "fastnoisy", "train", data, tmp_path, "--recipe", "demo", ranks=2, check=False)
    assert done.returncode
    assert done.stderr.count("with no checkpoint to resume from") == 1
