"""Next week's run: --init, more epochs, frozen layers, and modules of the user's own."""

import shutil

import micro_model  # noqa: F401
import numpy as np
import pytest
import torch
from helpers import picture, weights
from run_jobs import stopped_after
from runs import assert_same_weights, make_data, train
from safetensors.torch import load_file, save_file
from torch import nn

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.methods.ce import CrossEntropy
from fastnoisy.models import own_modules


@pytest.fixture(scope="module")
def earlier(data, tmp_path_factory):
    train(data, run := tmp_path_factory.mktemp("earlier"), method="ce", epochs=6)
    return run


def test_a_warm_start_keeps_rows_by_class_name_and_outlives_its_source(earlier, tmp_path):
    rows = [(n % 3, ["3", "new", "1"][n % 3], "", "train" if n < 30 else "val") for n in range(36)]
    data, source = make_data(tmp_path, rows), shutil.copytree(earlier, tmp_path / "source-run")
    options = {"method": "ce", "init": source, "epochs": 2, "lr": 0, "precision": "fp32"}
    with stopped_after(1):
        fastnoisy.train(data, tmp_path / "run", **options)
    shutil.rmtree(source)
    assert fastnoisy.train(data, tmp_path / "run", **options)["model"] == "small_cnn"
    old, new = load_file(earlier / "best.safetensors"), weights(tmp_path / "run")
    assert torch.equal(new["head.weight"][:2], old["head.weight"][[1, 3]])
    assert torch.equal(new["backbone.net.0.weight"], old["backbone.net.0.weight"])
    with pytest.raises(FastnoisyError, match="has the weights of small_cnn"):
        fastnoisy.train(data, tmp_path / "other", init=earlier, model="resnet18")


@pytest.mark.parametrize("name", [".", "best.safetensors"])
def test_no_score_counts_what_the_first_run_trained_on(data, earlier, tmp_path, name):
    options = {"method": "ce", "init": earlier / name, "epochs": 1, "train_fraction": 0.3}
    train(data, tmp_path / "run", **options)
    with pytest.raises(FastnoisyError, match="trained on all 70 images"):
        fastnoisy.eval(tmp_path / "run", data=data, split="train")
    (tmp_path / "run/images.parquet").unlink()
    with pytest.raises(FastnoisyError, match="Restore it from a copy"):
        train(data, tmp_path / "run", **options)


class Runs:
    def __reduce__(self):
        return print, ("ran",)


def test_a_file_of_weights_loads_as_scripts_save_it_but_no_pickled_object(data, earlier, tmp_path, capsys):
    old = {name.removeprefix("backbone.net."): tensor for name, tensor in weights(earlier).items()}
    save_file(old, tmp_path / "plain.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module.{name}": t for name, t in old.items()}}, tmp_path / "ddp.pth")
    for number, file in enumerate(
        [tmp_path / "plain.safetensors", tmp_path / "ddp.pth", earlier / "model.safetensors"]
    ):
        train(data, tmp_path / str(number), method="ce", init=file, epochs=1, lr=0)
        assert torch.equal(weights(tmp_path / str(number))["backbone.net.3.weight"], old["3.weight"])
    torch.save({"weights": Runs()}, tmp_path / "object.pth")
    with pytest.raises(FastnoisyError, match="could run code"):
        train(data, tmp_path / "run", init=tmp_path / "object.pth")
    assert "ran" not in capsys.readouterr().out
    with pytest.raises(FastnoisyError, match="of another shape"):
        train(data, tmp_path / "run", model="micro_cnn", init=tmp_path / "ddp.pth")


def test_a_run_from_an_exported_folder_does_not_need_it_later(data, earlier, tmp_path):
    fastnoisy.export(earlier, tmp_path / "exp1")
    options = {"method": "ce", "model": f"local-dir:{tmp_path / 'exp1'}", "pretrained": True}
    with stopped_after(1):
        train(data, tmp_path / "run", **options)
    shutil.rmtree(tmp_path / "exp1")
    train(data, tmp_path / "run", **options)
    assert fastnoisy.predict(tmp_path / "run", picture(2))[0]["label"] == "2"
    assert fastnoisy.export(tmp_path / "run", tmp_path / "exp2")["architecture"] == "small_cnn"


@pytest.mark.parametrize("method", ["ce", "auto", "expertnet"])
def test_a_finished_run_takes_more_epochs(data, tmp_path, method):
    before = train(data, tmp_path, method=method, epochs=3)
    after = train(data, tmp_path, method=method, epochs=5)
    assert (after["epochs"], after["steps"] > before["steps"]) == (5, True)
    with pytest.raises(FastnoisyError, match="epochs was 5 and is now 4"):
        train(data, tmp_path, method=method, epochs=4)


class FrozenStem(CrossEntropy):
    def build_module(self, backbone):
        backbone.net[0].requires_grad_(False)
        return super().build_module(backbone)


@pytest.mark.parametrize("engine", [{}, {"engine": "deepspeed"}, {"engine": "deepspeed", "zero_stage": 3}])
def test_frozen_layers_stay_and_an_averaged_run_resumes(data, tmp_path, engine):
    options = {"method": f"{__name__}:FrozenStem", "model": "micro_cnn", "averaging": 1, **engine}
    train(data, tmp_path / "whole", **options)
    with stopped_after(1):
        train(data, tmp_path / "cut", **options)
    first = {name: tensor.clone() for name, tensor in weights(tmp_path / "cut").items()}
    train(data, tmp_path / "cut", **options)
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")
    last, live = weights(tmp_path / "cut"), load_file(max((tmp_path / "cut").glob("checkpoint-*")))
    assert torch.equal(last["backbone.net.0.weight"], first["backbone.net.0.weight"])
    assert not torch.equal(last["head.weight"], first["head.weight"])
    assert not torch.equal(last["head.weight"], live["weights/head.weight"])


class Net(nn.Sequential):
    def __init__(self, width=8):
        super().__init__(nn.Conv2d(3, width, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_a_module_of_ones_own_trains_and_loads(data, tmp_path):
    for width in (8, 12):
        train(data, tmp_path / str(width), method="auto", model=Net(width), epochs=8, lr=0.05)
    own_modules._registered.clear()  # as in a new process
    assert fastnoisy.eval(tmp_path / "8")["accuracy"] > 0.9
    with pytest.raises(FastnoisyError, match="register_model"):
        fastnoisy.eval(tmp_path / "12")
    fastnoisy.register_model(Net(12))
    model = fastnoisy.load(tmp_path / "12")
    image = (torch.tensor(np.array(picture(3))) / 255 - torch.tensor(model.mean)) / torch.tensor(model.std)
    assert model.classes[model(image.permute(2, 0, 1)[None]).argmax()] == "3"
    with pytest.raises(FastnoisyError, match="Pool and flatten"):
        train(data, tmp_path / "maps", model=nn.Conv2d(3, 4, 1))


def test_images_in_memory_predict_as_their_files_do(earlier, tmp_path):
    picture(1).save(tmp_path / "one.png")
    array = np.array(picture(1))
    tensor = torch.tensor(array).permute(2, 0, 1)
    rows = fastnoisy.predict(earlier, [tmp_path / "one.png", picture(1), array, tensor / 255, np.stack([array] * 2)])
    assert [row["path"] for row in rows[1:]] == list("12345")
    assert [row["probability"] for row in rows] == pytest.approx([rows[0]["probability"]] * 6, abs=1e-5)
    with pytest.raises(FastnoisyError, match="before any normalisation"):
        fastnoisy.predict(earlier, tensor / 100 - 1)
