"""auto and its teacher, end to end."""

import json
import os
import shutil

import micro_model  # noqa: F401
import numpy as np
import pytest
import timm
import torch
from helpers import ROOT, TINY, metrics, python, write_table
from run_jobs import signalled_at, stopped_after
from runs import assert_same_weights, train
from safetensors.torch import load_file, save_file

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch
from fastnoisy.methods.skipping import Skipping
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training.checkpoints import read, read_whole
from fastnoisy.training.trained import Trained

TRUTH = np.arange(120) % 4
GIVEN = np.where(np.arange(120) // 4 % 3 == 0, (TRUTH + 1 + np.arange(120) // 12 % 3) % 4, TRUTH)
IS_UNLABELLED = np.arange(120) >= 96


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """A third of the given labels are wrong, none is verified, and a fifth of train has no label."""
    folder = tmp_path_factory.mktemp("noisy")
    rows = [(t, "" if none else g, "", "train") for t, g, none in zip(TRUTH, GIVEN, IS_UNLABELLED, strict=True)]
    rows += [(n % 4, n % 4, n % 4, split) for split in ("val", "test") for n in range(24)]
    fastnoisy.shard(write_table(folder / "source", rows), folder / "data")
    return folder / "data"


def share_of_right_targets(data, run):
    dataset = Dataset(data)
    state, _ = read_whole(max(run.glob("checkpoint-*")))
    ids = dataset.split("train")
    rows = [int(key.partition(".")[0]) for key in dataset.keys(ids)]
    return (state["method/targets.values"][ids].argmax(1).numpy() == TRUTH[rows]).mean()


def test_a_teacher_mends_the_labels_of_a_student_from_scratch_and_can_be_exported(noisy, tmp_path, pretrained_model):
    teacher, run = shutil.copytree(pretrained_model.partition(":")[2], tmp_path / "teacher"), tmp_path / "run"
    summary = train(noisy, run, method="auto", model="micro_cnn", teacher=f"local-dir:{teacher}", epochs=1, lr=1e-6)
    assert share_of_right_targets(noisy, run) > 0.95
    assert summary["backbone_images"] == 120  # the unlabelled images too
    assert summary["teacher"]["is_better"] and summary["teacher"]["val_accuracy"] > 0.95

    shutil.rmtree(teacher)
    assert fastnoisy.eval(run, checkpoint="teacher")["accuracy"] > 0.95
    fastnoisy.export(run, tmp_path / "out", checkpoint="teacher")
    assert timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).num_classes == 4


def test_the_student_overrules_a_poor_teacher(noisy, tmp_path, pretrained_model):
    blind = shutil.copytree(pretrained_model.partition(":")[2], tmp_path / "blind")
    weights = load_file(blind / "model.safetensors")
    weights["conv1.0.weight"].zero_()
    save_file(weights, blind / "model.safetensors")
    options = {"model": pretrained_model, "pretrained": True, "teacher": f"local-dir:{blind}", "epochs": 1}
    summary = train(noisy, tmp_path / "run", method="auto", **options)
    assert share_of_right_targets(noisy, tmp_path / "run") > 0.95
    assert not summary["teacher"]["is_better"]


def test_a_run_with_every_part_resumes_bit_for_bit_and_keeps_its_teacher(noisy, tmp_path, pretrained_model):
    options = {"method": "auto", "model": pretrained_model, "pretrained": True, "epochs": 5, "augment": "trivial"}
    options |= {"averaging": 0.2, "auto": {"skip": 0.5}}
    summary = train(noisy, tmp_path / "whole", teacher=pretrained_model, **options)
    assert summary["backbone_images"] < 4 * 120
    assert "imitation" in metrics(tmp_path / "whole")[-1]
    with stopped_after(1):
        train(noisy, tmp_path / "cut", teacher=pretrained_model, **options)
    with signalled_at(10):
        train(noisy, tmp_path / "cut", **options)
    train(noisy, tmp_path / "cut", **options)
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")

    saved, position = read(tmp_path / "whole/best.safetensors")
    assert position.temperature != 1
    loaded = Trained.load(tmp_path / "whole").method.module.head.weight
    torch.testing.assert_close(loaded * position.temperature, saved["head.weight"])


def test_no_teacher_is_fetched_without_pretrained_weights_and_a_missing_one_says_how(data, tmp_path):
    train(data, tmp_path / "run", method="auto", epochs=1)
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["teacher"] == "none"
    with pytest.raises(FastnoisyError, match="has no teacher"):
        fastnoisy.eval(tmp_path / "run", checkpoint="teacher")
    with pytest.raises(FastnoisyError, match="dat has no teacher"):
        train(data, tmp_path / "dat", teacher="resnet18")
    with pytest.raises(FastnoisyError, match=r"hf download timm/small_cnn.*--teacher none"):
        train(data, tmp_path / "offline", method="auto", teacher="small_cnn")


def test_skipping_spares_the_unlearnt_and_keeps_the_expected_weight():
    ids = np.arange(4000)
    skipping = Skipping(4000, 0.75, World(torch.device("cpu")))
    skipping.observe(Batch(None, torch.arange(4000), torch.ones(4000), (4000,)), (torch.arange(4000) < 1000).float())
    skipping.draw(ids, 0)
    assert (skipping.weights[:1000] == 1).all()
    assert set(skipping.weights[1000:].tolist()) == {0, 4}
    assert skipping.weights[1000:].mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("engine", [{"engine": "torch"}, {"engine": "deepspeed", "zero_stage": 3}])
def test_auto_is_good_before_its_first_step_and_resumes_from_there(data, tmp_path, pretrained_model, engine):
    options = TINY | engine | {"model": pretrained_model, "pretrained": True, "teacher": "none", "epochs": 4}
    del options["method"]
    fastnoisy.train(data, tmp_path / "whole", **options)
    with stopped_after(1):
        fastnoisy.train(data, tmp_path / "cut", **options)
    assert fastnoisy.train(data, tmp_path / "cut", **options)["method"] == "auto"
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")
    probe = metrics(tmp_path / "whole")[0]
    assert (probe["stage"], probe["step"], probe["val_accuracy"] > 0.9) == ("probe", 0, True)


def test_two_ranks_share_the_teacher_and_resume(noisy, tmp_path, pretrained_model):
    job = TINY | {"method": "auto", "model": pretrained_model, "pretrained": True, "teacher": pretrained_model}
    job |= {"data": str(noisy), "run": str(tmp_path / "run"), "epochs": 4, "averaging": 0.5, "auto": {"skip": 0.5}}
    environment = os.environ | {"PYTHONPATH": str(ROOT), "FASTNOISY_CACHE": str(tmp_path / "cache")}
    done = python(ROOT / "tests/support/run_jobs.py", json.dumps([job | {"signal": 10}, job]), ranks=2, env=environment)
    stopped, summary = json.loads(done.stdout)
    assert (stopped, summary["ranks"]) == (None, 2)
    assert summary["teacher"]["val_accuracy"] > 0.95
    assert share_of_right_targets(noisy, tmp_path / "run") > 0.95
