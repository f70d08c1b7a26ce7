"""A dry run's counts are checked against the real run's. How close its times are is for benchmarks/dry_run.py."""

import json
import os
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, contents, metrics, python
from hypothesis import given
from hypothesis import strategies as st
from run_jobs import signalled_at

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.cli import main
from fastnoisy.cli.estimate import print_estimate
from fastnoisy.distributed.world import join_world
from fastnoisy.features import Encoder, stored_features
from fastnoisy.methods import METHODS
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.labels import Labels
from fastnoisy.training import timing
from fastnoisy.training.stand_ins import StandIns
from fastnoisy.training.trainer import Trainer

pytest.importorskip("micro_model")
MICRO = TINY | {"model": "micro_cnn", "image_size": 8}


def stages(estimate):
    return {stage["stage"]: stage for stage in estimate["stages"]}


def trained_images(estimate):
    return sum(stage["images"] for name, stage in stages(estimate).items() if name.endswith(" px"))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_counted_as_it_then_runs(method, data, tmp_path):
    options = MICRO | {"method": method}
    estimate = fastnoisy.train(data, tmp_path / "run", dry_run=True, **options)
    assert not list(tmp_path.iterdir())
    summary = fastnoisy.train(data, tmp_path / "run", **options)
    assert (estimate["epochs_left"], estimate["steps_left"]) == (summary["epochs"], summary["steps"])
    assert trained_images(estimate) == summary["backbone_images"]
    assert stages(estimate)["validation"]["images"] == 2 * 13
    assert estimate["checkpoints_left"] == 2
    assert estimate["settings"] == json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert all(estimate[key] == summary[key] for key in ("labels_used", "val", "engine", "loader", "cached", "fused"))
    assert estimate["seconds"] == pytest.approx(sum(stage["seconds"] for stage in estimate["stages"]))


def test_each_image_size_is_timed_once_and_scaled_by_its_steps(data, tmp_path, monkeypatch):
    """The clock moves only in a step, by a second for each pixel of the side."""
    sides = []
    step = Trainer._step

    def timed_step(self, *arguments):
        sides.append(self.position.image_size)
        step(self, *arguments)

    def now(self):
        return timing.Duration(sum(sides), sum(sides)) - self._paused

    monkeypatch.setattr(Trainer, "_step", timed_step)
    monkeypatch.setattr(timing.Stopwatch, "now", now)
    options = MICRO | {"method": "ce", "image_size": 32, "epochs": 10, "progressive": True, "checkpoint_minutes": 1.5}
    estimate = fastnoisy.train(data, tmp_path / "run", dry_run=True, **options)
    few = list(sides)
    sides.clear()
    fastnoisy.train(data, tmp_path / "run", **options)
    assert few == sorted(few) and set(few) == {16, 32} and len(few) < len(sides)
    for side in (16, 32):
        assert stages(estimate)[f"train at {side} px"]["seconds"] == pytest.approx(side * sides.count(side))
    assert estimate["seconds"] == pytest.approx(sum(sides))
    hours = estimate["seconds"] / 3600
    assert estimate.get("gpu_hours") == pytest.approx(hours) or estimate["core_hours"] == hours * estimate["cores"]
    assert estimate["checkpoints_left"] == 10 + 4  # only an epoch of four steps at 32 px takes over 90 s


def test_the_teacher_counts_what_the_store_lacks_and_nothing_is_written(data, pretrained_model, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNOISY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "wandb", None)  # importing it would fail
    monkeypatch.setattr("fastnoisy.training.job.find_spec", lambda name: True)
    options = {"model": pretrained_model, "teacher": pretrained_model, "epochs": 2, "batch_size": 16, "wandb": "a"}
    cold = fastnoisy.train(data, tmp_path / "run", dry_run=True, **options)
    assert not list(tmp_path.iterdir())
    assert list(stages(cold))[:4] == ["start-up", "teacher's pass", "posterior fit", "probe, forward only"]
    assert stages(cold)["teacher's pass"]["images"] == 70 + 13
    assert stages(cold)["probe, forward only"]["images"] == 70

    dataset = Dataset(data)
    stored_features(dataset, dataset.split("train")[:50], Encoder(pretrained_model), join_world())
    before = contents(tmp_path)
    warm = fastnoisy.train(data, tmp_path / "run", dry_run=True, **options)
    assert stages(warm)["teacher's pass"]["images"] == 20 + 13
    assert contents(tmp_path) == before


def test_a_stopped_run_gets_its_time_left_and_is_not_touched(data, tmp_path, capsys):
    run = tmp_path / "run"
    options = MICRO | {"method": "auto", "epochs": 3}
    with signalled_at(6):
        fastnoisy.train(data, run, **options)
    stopped = metrics(run)[-1]
    (run / "model.safetensors").unlink()  # a real start would publish it again
    before = contents(run)
    estimate = fastnoisy.train(data, run, dry_run=True, **options)
    print_estimate(estimate)
    assert f"would resume in epoch 2, after step {stopped['step']}" in capsys.readouterr().out
    with pytest.raises(FastnoisyError, match="seed was 0 and is now 1"):
        fastnoisy.train(data, run, dry_run=True, **options | {"seed": 1})
    assert contents(run) == before

    newest = max(run.glob("checkpoint-*"))
    newest.write_bytes(b"damaged")
    assert fastnoisy.train(data, run, dry_run=True, **options)["steps_done"] < stopped["step"]
    assert newest.read_bytes() == b"damaged"
    newest.write_bytes(before[newest.name])

    summary = fastnoisy.train(data, run, **options)
    assert estimate["steps_left"] == summary["steps"] - stopped["step"]
    assert trained_images(estimate) == summary["backbone_images"] - stopped["backbone_images"]
    print_estimate(fastnoisy.train(data, run, dry_run=True, **options))
    assert "has finished its 3 epochs" in capsys.readouterr().out
    assert fastnoisy.train(data, run, dry_run=True, **options | {"epochs": 5})["epochs_left"] == 2
    assert (run / "summary.json").is_file()


def test_a_folder_that_train_would_refuse_is_refused(data, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(FastnoisyError, match=r"metrics\.jsonl"):
        fastnoisy.train(data, tmp_path, dry_run=True, **MICRO)
    assert contents(tmp_path) == {"metrics.jsonl": b"mine"}


def test_the_command_prints_the_choices_the_stages_and_the_cost(data, tmp_path, capsys):
    command = ["train", str(data), str(tmp_path / "run"), "--dry-run", "--method", "ce", "--model", "micro_cnn"]
    main([*command, "--no-pretrained"])
    printed = capsys.readouterr().out
    for words in ("micro_cnn at 8 px, with ce", "of RAM", "train at 8 px", "validation", "checkpoints", "-hours."):
        assert words in printed
    main([*command, "--no-pretrained", "--json"])
    estimate = json.loads(capsys.readouterr().out)
    print_estimate(estimate | {"gpu_hours": 1234.5, "memory": {"host": 3e9, "gpu": 9.7e9, "gpu_capacity": 85e9}})
    printed = capsys.readouterr().out
    assert "9.7 GB of 85.0 GB on each GPU" in printed and "1,234 GPU-hours" in printed


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a GPU for each rank")
def test_two_ranks_agree_on_one_estimate(data, pretrained_model, tmp_path):
    job = {"data": str(data), "run": str(tmp_path / "run"), "dry_run": True, "epochs": 2, "batch_size": 16}
    taught = job | {"model": pretrained_model, "teacher": pretrained_model}
    environment = os.environ | {"PYTHONPATH": str(ROOT), "FASTNOISY_CACHE": str(tmp_path / "cache")}
    jobs = json.dumps([taught, job | TINY | {"method": "expertnet", "accumulation": 2}])
    done = python(ROOT / "tests/support/run_jobs.py", jobs, ranks=2, env=environment)
    auto, expertnet = json.loads(done.stdout)
    assert (auto["ranks"], expertnet["ranks"]) == (2, 2)
    assert stages(auto)["teacher's pass"]["images"] == 70 + 13
    assert (auto["steps_left"], expertnet["epochs_left"]) == (5, 2)
    assert not list(tmp_path.iterdir())


@given(st.integers(2, 40), st.integers(1, 70), st.lists(st.integers(0, 49), min_size=1, max_size=9))
def test_a_stand_in_depends_on_its_id_alone(classes, width, ids):
    labels = Labels(np.arange(50) % (classes + 1) - 1, np.full(50, -1))
    stand_ins = StandIns(labels, classes, width, 1.0, torch.device("cpu"))
    everything = stand_ins.rows(np.arange(50))
    assert everything.shape == (50, width) and everything.isfinite().all()
    assert torch.equal(stand_ins.rows(np.array(ids)), everything[ids])
