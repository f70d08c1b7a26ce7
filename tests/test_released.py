"""Files that earlier releases wrote. Each archive's expected.json has that release's own results for them."""

import json
import tarfile
from contextlib import chdir

import micro_model  # noqa: F401
import numpy as np
import pytest
import torch
from helpers import ROOT, metrics, weights, write_table
from life_cycle import add, photos

import fastnoisy
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.splits import choose_splits


def unpack(version, folder):
    with tarfile.open(ROOT / f"tests/released/format-{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture
def format_2(tmp_path):
    """A data set with no val, a label version and some copies; a `finished` run, and one `stopped` in mid-epoch."""
    with chdir(tmp_path):
        yield unpack(2, tmp_path)


def test_files_of_format_version_1_open_resume_and_grow(tmp_path):
    """The archive has a data set and two unfinished runs, as release 0.1.0 wrote them, and its results for them."""
    expected = unpack(1, tmp_path)
    options = {"model": "micro_cnn", "pretrained": False, "epochs": 8, "batch_size": 8, "lr": 0.1, "precision": "fp32"}
    with chdir(tmp_path):
        assert fastnoisy.inspect("data").items() >= expected["inspect"].items()
        for method, own in (("dat", {"beta": 1}), ("expertnet", {"expert_width": 4})):
            score = fastnoisy.eval(method)
            for name, row in expected[method].pop("per_class").items():
                assert score["per_class"][name].items() >= row.items()
            assert score.items() >= expected[method].items()
            before = weights(tmp_path / method)["head.weight"].clone()
            fastnoisy.train("data", method, method=method, **{method: own}, **options)
            assert [
                line["resumed_from_step"] for line in metrics(tmp_path / method) if "resumed_from_step" in line
            ] == [12]
            assert (
                torch.cosine_similarity(before.flatten(), weights(tmp_path / method)["head.weight"].flatten(), 0) > 0.9
            )
        old = Dataset("data")
        fastnoisy.shard(write_table(tmp_path / "new", [(7, 1, "", "train")]), "data", append=True, key_prefix="new/")
        assert all((Dataset("data").read(sample) == old.read(sample)).all() for sample in range(len(old)))
        assert fastnoisy.eval("dat")["samples"] == 21


def test_a_data_set_of_format_version_2_opens_unchanged(format_2):
    assert fastnoisy.inspect("data").items() >= format_2["inspect"].items()
    assert Dataset("data").fingerprint() == format_2["fingerprint"]


@pytest.mark.parametrize(("run", "copies"), [("finished", 1), ("stopped", 0)])
def test_runs_of_format_version_2_score_as_they_did_but_for_copies_of_their_images(format_2, run, copies):
    """0037.jpg in test is 0013.jpg saved again. Only `finished` trained on that, and its release did not notice."""
    score = fastnoisy.eval(run)
    expected = format_2[run]["eval"]
    assert score["left_out"]["trained"] == copies
    assert (score["samples"], score["correct"]) == (expected["samples"] - copies, expected["correct"] - copies)
    score = fastnoisy.eval(run, split="val")
    expected = format_2[run]["eval_val"]
    assert (score["samples"], score["correct"]) == (expected["samples"], expected["correct"])


def test_a_run_of_format_version_2_resumes_to_the_weights_that_it_would_have_reached(format_2, tmp_path):
    fastnoisy.train("data", "stopped", **format_2["stopped"]["options"])
    expected = torch.tensor(format_2["stopped"]["final_head"])
    torch.testing.assert_close(weights(tmp_path / "stopped")["head.weight"], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("run", ["finished", "stopped"])
def test_old_runs_keep_their_division_and_new_ones_divide_old_data_by_group(format_2, run):
    dataset, settings = Dataset("data"), RunFolder(run).read_record()["settings"]
    old, new = (choose_splits(dataset, settings, run_version) for run_version in (2, 3))
    assert (old.train.tolist(), old.val.tolist()) == (format_2[run]["train"], format_2[run]["val"])
    assert not np.isin(new.val_digests(dataset), new.trained_digests(dataset)).any()
    assert [splits.training_labels(dataset).holds_out_by_id for splits in (old, new)] == [True, False]


def test_an_append_migrates_format_version_2_and_finds_the_copies_that_it_hid(format_2, tmp_path):
    old = Dataset("data")
    assert len(set(old.groups)) == len(old) - 3
    report = fastnoisy.shard(write_table(tmp_path / "new", [(7, 1, "", "train")]), "data", append=True, key_prefix="n/")
    new, leak = Dataset("data"), old.keys().index("0013.jpg")
    assert (report["format_version"], report["label_version"], report["duplicates"]["left_train"]) == (3, 1, 1)
    assert new.groups[leak] == new.groups[old.keys().index("0037.jpg")]
    assert set(new.split("train")) == set(old.split("train")) - {leak} | {len(old)}
    assert (new.digests[:-1] == old.digests).all()
    assert (new.labels.verified[:-1] == old.labels.verified).all()


def test_an_old_run_finds_its_images_in_other_data_and_after_an_append(format_2, tmp_path):
    old = Dataset("data")
    known = [(old.read(sample).tobytes(), 0, "", "test") for sample in format_2["finished"]["train"][:3]]
    other = add(tmp_path / "other", "a", known + photos(range(500, 504), "test"))
    score = fastnoisy.eval("finished", data=other)
    assert (score["samples"], score["left_out"]["trained"]) == (4, 3)
    add(tmp_path, "new", known + photos(range(500, 504), "test", verified=True))
    score = fastnoisy.eval("finished")
    assert (score["samples"], score["left_out"]["trained"]) == (5 + 4, 1 + 3)
    assert fastnoisy.eval("finished", split="val")["samples"] == 3


def test_an_old_run_refuses_another_data_set_in_the_place_of_its_own(format_2, tmp_path):
    (tmp_path / "data").rename(tmp_path / "moved")
    add(tmp_path, "new", photos(range(500, 504), "test"))
    with pytest.raises(fastnoisy.FastnoisyError, match=r"no longer the data set .* --data"):
        fastnoisy.eval("finished")
    assert fastnoisy.eval("finished", data="moved")["left_out"]["trained"] == 1
    assert fastnoisy.eval("finished", data="data")["left_out"]["trained"] is None


def test_a_run_of_format_version_1_is_scored_after_an_append_that_recorded_no_sizes(tmp_path):
    unpack(1, tmp_path)
    manifest = add(tmp_path, "new", photos(range(500, 504))) / "manifest.json"
    content = json.loads(manifest.read_text())
    del content["sizes"]  # as release 0.2.0 left it
    manifest.write_text(json.dumps(content))
    with chdir(tmp_path):
        assert fastnoisy.eval("dat")["samples"] == 21
