"""From raw JPEGs, `predict` and the exported models give the predictions of `eval`."""

import csv
import json
import resource
import shutil

import numpy as np
import pytest
import timm
import torch
from helpers import contents, jpeg, noisy_rows, write_files, write_tar
from PIL import Image
from runs import train

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training.trained import Trained


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    train(data, folder := tmp_path_factory.mktemp("serving"), method="expertnet", epochs=3, lr=3e-4)
    return folder


def evaluated(run, data):
    """Return the test images' files, and the probabilities that `eval` scores."""
    dataset, trained = Dataset(data), Trained.load(run)
    ids = dataset.split("test")
    logits = trained.evaluator(dataset).logits(ids, trained.position.image_size).cpu()
    return [data.parent / "source" / key for key in dataset.keys(ids)], logits.softmax(1)


def test_files_get_the_predictions_of_eval(data, run):
    files, expected = evaluated(run, data)
    rows = fastnoisy.predict(run, files)
    assert [int(row["label"]) for row in rows] == expected.argmax(1).tolist()
    assert [row["probability"] for row in rows] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    assert (
        sum(int(row["label"]) == noisy_rows()[int(path.stem)][0] for row, path in zip(rows, files, strict=True))
        == fastnoisy.eval(run)["correct"]
    )


def test_a_given_label_goes_through_the_expert(data, run):
    from_table, from_shards = (
        {row["path"]: row for row in fastnoisy.predict(run, x, use_given_label=True)}
        for x in (data.parent / "source/labels.csv", data)
    )
    assert {path: row["label"] for path, row in from_table.items()} == {
        path: row["label"] for path, row in from_shards.items()
    }
    used = [row for path, row in from_table.items() if int(path[:4]) >= 83 and row["given_label_used"]]
    correct = sum(int(row["label"]) == noisy_rows()[int(row["path"][:4])][0] for row in used)
    scored = fastnoisy.eval(run)["with_given_label"]
    assert (len(used), correct) == (scored["samples"], scored["correct"])


def test_a_prediction_ignores_given_labels_unless_asked(data, run):
    table = data.parent / "source/labels.csv"
    from_images = {row["path"]: row for row in fastnoisy.predict(run, table.parent)}
    for labelled in (table, data):
        rows = fastnoisy.predict(run, labelled)
        assert [row["given_label_used"] for row in rows] == [None] * 104
        expected = [from_images[row["path"]]["probability"] for row in rows]
        assert [row["probability"] for row in rows] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(FastnoisyError, match="needs given labels"):
        fastnoisy.predict(run, table.parent, use_given_label=True)


def test_an_unreadable_file_gets_a_row_that_says_so(run, tmp_path):
    write_files(tmp_path / "in", {"=a.jpg": jpeg(1), "deep/b.jpg": "<html>", "deep/c.jpg": jpeg(2)[:-99]})
    tar = write_tar(tmp_path / "web.tar", {"0.jpg": jpeg(1), "0.cls": b"3", "1.jpg": jpeg(2)})
    tar.write_bytes(tar.read_bytes()[:2600])
    fastnoisy.predict(run, [tmp_path / "in", tar], out=tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(row["path"], bool(row["label"]), row["error"][:19]) for row in rows] == [
        ("'=a.jpg", True, ""),
        ("deep/b.jpg", False, "the file is not an "),
        ("deep/c.jpg", False, "the file cannot be "),
        ("web.tar/0.jpg", True, ""),
        ("web.tar", False, "the tar is cut shor"),
    ]
    with pytest.raises(FastnoisyError, match="is an input too"):
        fastnoisy.predict(run, tmp_path / "out.csv", out=tmp_path / "out.csv")


@pytest.mark.parametrize("model", ["test_resnet", "test_vit", "test_convnext"])
def test_timm_and_onnx_give_the_predictions_of_eval(data, tmp_path, model):
    train(data, tmp_path / "run", method="ce", model=model, image_size=48, epochs=6, lr=2e-3)
    files, expected = evaluated(tmp_path / "run", data)
    fastnoisy.export(tmp_path / "run", tmp_path / "out", onnx=model != "test_convnext")
    loaded = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    assert loaded.pretrained_cfg["label_names"] == ["0", "1", "2", "3"]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(loaded))
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in files])
    with torch.no_grad():
        logits = loaded(images)
    assert torch.equal(logits.argmax(1), expected.argmax(1))
    torch.testing.assert_close(logits.softmax(1), expected, atol=0.05, rtol=0)
    if model != "test_convnext":
        session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "out/model.onnx")
        np.testing.assert_allclose(session.run(None, {"images": images.numpy()})[0], logits, atol=1e-3)


@pytest.mark.parametrize("name", ["labels.csv", "data/index.parquet", "data/labels.json", "link.csv", "data"])
def test_predict_and_compare_replace_no_other_file(data, run, tmp_path, name):
    shutil.copytree(data, tmp_path / "data")
    write_files(tmp_path, {"labels.csv": "path,label\na.jpg,cat\n"})
    (tmp_path / "link.csv").symlink_to("nowhere.csv")
    before = contents(tmp_path)
    with pytest.raises(FastnoisyError, match=r"would overwrite|does not write \.json"):
        fastnoisy.predict(run, data, out=tmp_path / name)
    with pytest.raises(FastnoisyError, match=r"would overwrite|does not write \.json"):
        fastnoisy.compare(run, out=tmp_path / name)
    assert contents(tmp_path) == before


def test_predictions_are_replaced_and_their_edits_kept(data, run, tmp_path):
    image, out = data.parent / "source/0001.jpg", tmp_path / "out.csv"
    for _ in range(2):
        fastnoisy.predict(run, image, out=out)
    assert not list(tmp_path.glob("*edited*"))
    fresh = out.read_text()
    out.write_text(fresh + "my notes")
    fastnoisy.predict(run, image, out=out)
    assert [path.read_text() for path in (out, *tmp_path.glob("out-edited-*.csv"))] == [fresh, fresh + "my notes"]


def test_an_export_that_meets_a_full_disk_leaves_the_last_one(run, tmp_path):
    fastnoisy.export(run, write_files(tmp_path, {"model.onnx": "mine", "README.md": "mine"}))
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    other = shutil.copytree(run, tmp_path.with_name("renamed"))
    record = json.loads((other / "run.json").read_text())
    (other / "run.json").write_text(json.dumps(record | {"classes": list("abcd")}))
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["model.safetensors"]) // 2, limits[1]))
    try:
        with pytest.raises(FastnoisyError, match="free some space"):
            fastnoisy.export(other, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    (tmp_path / ".fastnoisy-export.json").unlink()  # so it is known by its contents
    fastnoisy.export(other, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["label_names"] == list("abcd")
    assert (tmp_path / "model.onnx").read_text() == (tmp_path / "README.md").read_text() == "mine"


def test_export_does_not_overwrite_a_run(run):
    with pytest.raises(FastnoisyError, match="would overwrite"):
        fastnoisy.export(run, run)
