"""What happens to a run when processes die, signals come, and files or numbers go bad."""

import json
import os
import resource
import shutil
import signal

import micro_model  # noqa: F401
import pytest
from helpers import ROOT, TINY, metrics, python
from run_jobs import signalled_at, stopped_after
from runs import assert_same_weights, train

import fastnoisy
from fastnoisy import FastnoisyError, PreemptedError
from fastnoisy.methods import METHODS
from fastnoisy.methods.ce import CrossEntropy
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training import checkpoints
from fastnoisy.training.run_folder import RunFolder


def saved_steps(run):
    return [checkpoints.read(path)[1].step for path in RunFolder(run).checkpoints()]


def test_every_method_survives_sigkill_bit_for_bit():
    done = python("-m", "benchmarks.soak", "kills", "--kills", 2, "--epochs", 5, "--methods", *METHODS)
    assert {method for method, result in json.loads(done.stdout).items() if result["bit_identical"]} == set(METHODS)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_stops_and_dropout_resumes_exactly(data, tmp_path, number):
    before = signal.getsignal(number)
    train(data, tmp_path / "whole", model="micro_cnn")
    with signalled_at(6, number), pytest.raises(PreemptedError, match=f"{number.name}, and saved at step 7"):
        train(data, tmp_path / "cut", model="micro_cnn")
    assert (saved_steps(tmp_path / "cut"), signal.getsignal(number)) == ([5, 7], before)
    train(data, tmp_path / "cut", model="micro_cnn")
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")
    assert [line["backbone_images"] for line in metrics(tmp_path / "cut")][-1] == 210


@pytest.mark.parametrize("damage", [lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:], lambda b: b[:999], lambda b: b""])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(data, tmp_path, capsys, damage):
    train(data, tmp_path / "whole", epochs=4)
    with stopped_after(3):
        train(data, tmp_path / "cut", epochs=4)
    newest = RunFolder(tmp_path / "cut").checkpoint(15)
    newest.write_bytes(damage(newest.read_bytes()))
    train(data, tmp_path / "cut", epochs=4)
    assert f"{newest} is damaged. Falling back to checkpoint-000000010" in capsys.readouterr().err
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")
    assert ([line["step"] for line in metrics(tmp_path / "cut")], saved_steps(tmp_path / "cut")) == (
        [5, 10, 11, 15, 20],
        [15, 20],
    )


def test_a_full_disk_keeps_the_last_checkpoint(data, tmp_path):
    with stopped_after(1):
        train(data, tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (RunFolder(tmp_path).checkpoint(5).stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(FastnoisyError, match="free some space"):
            train(data, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_steps(tmp_path) == [5]
    (tmp_path / "model.safetensors").unlink()
    assert train(data, tmp_path)["epochs"] == 2


class Poisoned(CrossEntropy):
    def start_step(self, progress):
        Poisoned.last, self.poison = self, float("nan") if 0.6 < progress < 0.7 else 1.0

    def loss(self, outputs, batch):
        return {"loss": super().loss(outputs, batch)["loss"] * self.poison}


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "rmsprop"])
@pytest.mark.parametrize("engine", [{"engine": "torch"}, {"engine": "deepspeed", "zero_stage": 2}])
def test_a_nan_loss_reaches_neither_the_weights_nor_a_checkpoint(data, tmp_path, optimizer, engine):
    with pytest.raises(FastnoisyError, match="diverged: the loss"):
        train(data, tmp_path, method=f"{__name__}:Poisoned", optimizer=optimizer, **engine)
    assert all(parameter.isfinite().all() for parameter in Poisoned.last.module.parameters())
    assert saved_steps(tmp_path) == [4]


def test_one_ranks_damaged_shard_ends_the_job_with_its_name(data, tmp_path):
    copy, dataset = shutil.copytree(data, tmp_path / "data"), Dataset(data)
    with (copy / "train-000001.tar").open("r+b") as file:
        file.seek(int(dataset.offset[40]) + int(dataset.length[40]) - 9)
        file.write(b"bit rot")  # which still decodes
    done = python(
        "-m", "fastnoisy", "train", copy, tmp_path / "run", "--recipe", "demo", ranks=2, check=False, timeout=120
    )
    assert done.returncode
    assert f"fastnoisy: {dataset.keys()[40]} in {copy}/train-000001.tar is damaged" in done.stderr
    assert "RuntimeError" not in done.stderr


def test_a_run_at_a_url_resumes_and_evaluates(s3, data, tmp_path):
    run = "s3://bucket/run"
    train(data, tmp_path / "here", epochs=3)
    with signalled_at(6):
        train(data, run, epochs=3)
    train(data, run, epochs=3)
    s3.fs.get("bucket/run/", str(tmp_path / "there"), recursive=True)
    assert_same_weights(tmp_path / "there", tmp_path / "here")
    assert ([line["step"] for line in metrics(tmp_path / "there")], saved_steps(run)) == ([5, 7, 8, 10, 15], [10, 15])
    assert fastnoisy.eval(run) == fastnoisy.eval(tmp_path / "here")


def test_wandb_continues_one_run(data, tmp_path):
    script = f"""
import fastnoisy, run_jobs
for stop in (1, None):
    with run_jobs.stopped_after(stop):
        fastnoisy.train({str(data)!r}, {str(tmp_path)!r}, wandb="project", **{TINY})
    __import__("time").sleep(1)"""
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path / "home")}
    python("-c", script, env=os.environ | offline | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests/support'}"})
    logs = sorted(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert [log.name for log in logs] == [f"run-{json.loads((tmp_path / 'run.json').read_text())['id']}.wandb"] * 2
    assert [b"resumed_from_step" in log.read_bytes() for log in logs] == [False, True]
