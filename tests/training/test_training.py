import shutil

import micro_model  # noqa: F401
import numpy as np
import pytest
import torch
from helpers import ROOT, metrics, weights
from run_jobs import stopped_after
from runs import assert_same_weights, make_data, train, with_column
from safetensors.torch import load_file
from scipy.stats import binomtest

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.methods import METHODS, find_method
from fastnoisy.methods.base import Stage
from fastnoisy.methods.ce import CrossEntropy
from fastnoisy.settings import RECIPES, Settings, resolve
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.locks import exclusive
from fastnoisy.training.optimization import rate_factor
from fastnoisy.training.predictions import wilson_interval
from fastnoisy.training.splits import choose_splits


@pytest.mark.parametrize("method", METHODS)
def test_methods_learn(data, tmp_path, method):
    summary = train(data, tmp_path, method=method, epochs=8, precision="auto")
    result = fastnoisy.eval(tmp_path)
    assert result["accuracy"] == result["correct"] / 21 > 0.9
    assert [row["samples"] for row in result["per_class"].values()] == [6, 5, 5, 5]
    assert result.get("with_given_label", {}).get("samples") == (18 if method in ("expertnet", "auto") else None)
    assert summary["labels_used"] == {"given": 61, "verified": 35 if find_method(method).uses_verified else 0}
    assert fastnoisy.eval(tmp_path, split="val")["accuracy"] == summary["best_val_accuracy"]
    assert fastnoisy.eval(tmp_path, checkpoint="last")["epoch"] == 8


def test_metrics_and_progressive_resizing(data, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(data, tmp_path, epochs=5, image_size=64, progressive=True, clean_ratio=0.5, log_every=4)
    lines = metrics(tmp_path)
    assert all({"step", "epoch", "image_size", "backbone_images"} <= line.keys() for line in lines)
    ends = [(line["step"], line["image_size"], line["backbone_images"]) for line in lines if "val_accuracy" in line]
    assert ends == [(5, 32, 105), (10, 32, 210), (15, 48, 315), (20, 64, 420), (25, 64, 525)]
    assert [line["step"] for line in lines if "data_wait" in line][:4] == [4, 5, 8, 10]
    assert len(EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("val_accuracy")) == 5


@pytest.mark.parametrize("method", METHODS)
def test_the_same_command_resumes_exactly(data, tmp_path, method):
    train(data, tmp_path / "whole", method=method, epochs=3)
    with stopped_after(1):
        train(data, tmp_path / "cut", method=method, epochs=3)
    with (tmp_path / "cut/metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "epoch": 2, "loss": 1}\n{"step": 7, "ep')
    for _ in range(2):  # the second call finds the run finished
        train(data, tmp_path / "cut", method=method, epochs=3, log_every=99)
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")
    cut, whole = metrics(tmp_path / "cut"), metrics(tmp_path / "whole")
    assert cut.pop(1)["resumed_from_step"] == whole[0]["step"]
    assert [(line["step"], line["val_accuracy"]) for line in cut] == [
        (line["step"], line["val_accuracy"]) for line in whole
    ]


def test_another_run_is_not_overwritten(data, tmp_path):
    train(data, tmp_path / "run")
    with pytest.raises(FastnoisyError, match=r"seed was 0 and is now 1; dat\.beta was"):
        train(data, tmp_path / "run", seed=1, dat={"beta": 9})
    with pytest.raises(FastnoisyError, match="not those that it started on"):
        train(with_column(data, tmp_path / "other", "given", lambda labels: [0] * len(labels)), tmp_path / "run")
    with exclusive(tmp_path / "run"), pytest.raises(FastnoisyError, match="Another job"):
        train(data, tmp_path / "run")
    for path in (tmp_path / "run").glob("checkpoint-*"):
        path.write_text("damaged")
    with pytest.raises(FastnoisyError, match=r"checkpoint-0+10\.safetensors is damaged"):
        train(data, tmp_path / "run")
    for path in (tmp_path / "run").glob("checkpoint-*"):
        path.unlink()
    with pytest.raises(FastnoisyError, match="no checkpoint to resume from"):
        train(data, tmp_path / "run")


def test_divergence_stops_the_run_and_saves_nothing(data, tmp_path):
    with pytest.raises(FastnoisyError, match="diverged"):
        train(data, tmp_path, optimizer="sgd", lr=9e8, weight_decay=9e8)
    assert not list(tmp_path.glob("*.safetensors"))
    assert train(data, tmp_path)["epochs"] == 2


class Rewinding(CrossEntropy):
    def stages(self):
        return [Stage("first", 1), Stage("second", 2), Stage("again", 1, lr_scale=0, restore="first")]


@pytest.mark.parametrize("engine", [{"engine": "torch"}, *({"engine": "deepspeed", "zero_stage": n} for n in (1, 3))])
def test_a_stage_restores_earlier_weights_across_a_resume(data, tmp_path, monkeypatch, engine):
    monkeypatch.setitem(METHODS, "rewinding", f"{__name__}:Rewinding")
    heads = []
    for stop in (1, 2, None):
        with stopped_after(stop):
            train(data, tmp_path, method="rewinding", **engine)
        heads.append(weights(tmp_path)["head.weight"].clone())
    assert [torch.equal(head, heads[0]) for head in heads] == [True, False, True]


@pytest.mark.parametrize("method", METHODS)
def test_hidden_labels_change_no_weight(data, tmp_path, method):
    fastnoisy.shard(data.parent / "source/labels.csv", tmp_path / "a", noise="symmetric:0.3", verified_fraction=0.3)
    with_column(tmp_path / "a", tmp_path / "b", "oracle", lambda labels: labels[:70][::-1] + labels[70:])
    with_column(tmp_path / "b", tmp_path / "c", "verified", lambda labels: labels[:70] + labels[70:][::-1])
    for name in "abc":
        train(tmp_path / name, tmp_path / f"run-{name}", method=method)
        assert_same_weights(tmp_path / f"run-{name}", tmp_path / "run-a")
    assert fastnoisy.eval(tmp_path / "run-a") == fastnoisy.eval(tmp_path / "run-b")


@pytest.mark.parametrize(("verified", "size", "labels"), [(0, 30, "given"), (10, 30, "given"), (120, 24, "verified")])
def test_val_is_held_out_of_train(tmp_path, capsys, verified, size, labels):
    data = make_data(tmp_path, [(n % 2, n % 2, n % 2 if n < verified else "", "train") for n in range(300)])
    summary = train(data, tmp_path / "run", epochs=1, train_fraction=0.5)
    assert summary["val"] == {"samples": size, "labels": labels, "held_out_of_train": True}
    assert "There is no val split" in capsys.readouterr().err
    splits = choose_splits(Dataset(data), Settings(train_fraction=0.5))
    assert len(splits.train) == (300 - size) // 2
    assert not np.isin(splits.val, splits.train).any()
    assert fastnoisy.eval(tmp_path / "run", split="val")["samples"] == size
    with pytest.raises(FastnoisyError, match="no test split"):
        fastnoisy.eval(tmp_path / "run")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([(0, 0, "", "test"), (1, 1, "", "val")], {}, "train split .* has 0 samples"),
        ([(n % 2, n % 2, "", "train") for n in range(6)], {"method": "expertnet"}, "both a given and a verified"),
        ([(n % 2, "", n % 2, "train") for n in range(6)], {"method": "ce"}, "given labels"),
        ([(n % 2, n % 2, "", "train") for n in range(6)], {"method": "expert"}, "Did you mean 'expertnet'"),
        ([(n % 2, n % 2, "", "train") for n in range(6)], {"model": "resnet-50"}, "Did you mean 'resnet50'"),
        ([(n % 2, n % 2, "", "train") for n in range(6)], {"pretrained": True}, "--no-pretrained"),
    ],
)
def test_mistakes_are_named_before_training(tmp_path, rows, options, message):
    with pytest.raises(FastnoisyError, match=message):
        train(make_data(tmp_path, rows), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", METHODS)
def test_a_handful_of_samples(tmp_path, method):
    data = make_data(tmp_path, [(0, 0, 0, "train"), (1, 1, "", "train"), (1, 1, 1, "val")])
    assert train(data, tmp_path / "run", method=method, model="resnet10t", epochs=1)["steps"] == 1


def test_eval_matches_classes_by_name(data, tmp_path):
    train(data, tmp_path / "run", epochs=6)
    other = make_data(tmp_path / "other", [(2, 2, 2, "test"), (3, 0, 3, "test"), (3, 3, "", "test")])
    result = fastnoisy.eval(tmp_path / "run", data=other)
    assert (result["correct"], result["samples"], result["unscored"]) == (2, 2, 1)
    assert result["per_class"]["1"].items() >= {"samples": 0, "correct": 0, "accuracy": None}.items()
    with pytest.raises(FastnoisyError, match=r"knows no class.*Unknown class '[78]'"):
        fastnoisy.eval(tmp_path / "run", data=make_data(tmp_path / "third", [(7, 7, "", "test"), (6, 8, "", "test")]))


@pytest.mark.parametrize("model", ["test_vit", "test_convnext", "mobilenetv3_small_050"])
def test_other_timm_backbones(data, tmp_path, model):
    train(data, tmp_path, model=model, image_size=32, epochs=1)
    assert fastnoisy.eval(tmp_path)["samples"] == 21
    assert load_file(tmp_path / "best.safetensors").keys() == weights(tmp_path).keys()


@pytest.mark.parametrize(("correct", "samples"), [(0, 10), (7, 10), (300, 300), (207, 300)])
def test_wilson_interval(correct, samples):
    expected = binomtest(correct, samples).proportion_ci(method="wilson")
    assert wilson_interval(correct, samples) == pytest.approx(list(expected), abs=1e-6)


AWKWARD = {
    "no noise": [(n % 3, n % 3, n % 3 if n < 9 else "", "train") for n in range(30)] + [(0, 0, 0, "val")],
    "100 to 1": [(n == 0, int(n == 0), int(n == 0) if n < 9 else "", "train") for n in range(101)] + [(0, 0, 0, "val")],
    "an absent class": [(n % 2, n % 3 % 2, n % 2 if n < 9 else "", "train") for n in range(30)]
    + [(n, n, n, "val") for n in range(3)],
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_labels_break_no_method(tmp_path, case):
    data = make_data(tmp_path, AWKWARD[case])
    for method in METHODS:
        train(data, tmp_path / method, method=method, model="micro_cnn", epochs=5, coteaching={"noise_rate": 1.0})
        assert all(tensor.isfinite().all() for tensor in weights(tmp_path / method).values()), method


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.toml")))
def test_recipes_train_and_resume(data, tmp_path, recipe):
    """Each with its own network and optimizer, made small where that is possible."""
    size = min(resolve(recipe, {}).image_size or 32, 75 if "inception" in resolve(recipe, {}).model else 28)
    options = {"recipe": recipe, "pretrained": False, "image_size": size, "epochs": 2, "train_fraction": 0.08}
    with stopped_after(1):
        fastnoisy.train(data, tmp_path, **options)
    assert fastnoisy.train(data, tmp_path, **options)["epochs"] == 2
    assert recipe == "demo" or "Departures from the paper" in (RECIPES / f"{recipe}.toml").read_text()
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("schedule", "factors"), [("constant", [1, 1, 1]), ("linear", [1, 5 / 6, 1 / 6]), ("step", [1, 0.1, 0.01])]
)
def test_schedules(schedule, factors):
    settings = Settings(schedule=schedule, warmup=0, decay_after=0.4)
    assert [rate_factor(progress, settings) for progress in (0.1, 0.5, 0.9)] == pytest.approx(factors)


def test_the_method_in_the_docs_trains_from_its_own_package(data, tmp_path, monkeypatch):
    code = (ROOT / "docs/methods.md").read_text().split("```python\n")[1].split("```")[0]
    assert len(code.splitlines()) <= 30
    (tmp_path / "my_methods.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    train(data, tmp_path / "run", method="my_methods:SelfAdaptive", epochs=8)
    assert fastnoisy.eval(tmp_path / "run")["accuracy"] > 0.9
    with pytest.raises(FastnoisyError, match="not a subclass"):
        train(data, tmp_path / "other", method="os:getcwd")
