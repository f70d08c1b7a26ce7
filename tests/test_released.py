"""Files that earlier releases wrote. Each archive's expected.json has that release's own results for them."""

import json
import tarfile
from contextlib import chdir

import micro_model  # noqa: F401
import pytest
import torch
from helpers import ROOT, metrics, weights, write_table

import fastnoisy
from fastnoisy.shards.dataset import Dataset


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
            assert fastnoisy.eval(method).items() >= expected[method].items()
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


@pytest.mark.parametrize("run", ["finished", "stopped"])
def test_runs_of_format_version_2_score_as_they_did(format_2, run):
    for split, expected in (("test", format_2[run]["eval"]), ("val", format_2[run]["eval_val"])):
        score = fastnoisy.eval(run, split=split)
        assert (score["samples"], score["correct"]) == (expected["samples"], expected["correct"])


def test_a_run_of_format_version_2_resumes_to_the_weights_that_it_would_have_reached(format_2, tmp_path):
    fastnoisy.train("data", "stopped", **format_2["stopped"]["options"])
    expected = torch.tensor(format_2["stopped"]["final_head"])
    torch.testing.assert_close(weights(tmp_path / "stopped")["head.weight"], expected, atol=1e-3, rtol=0)
