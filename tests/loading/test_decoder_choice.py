"""The cache, the decoders' trials, and what a run remembers of them."""

import json
import sys

import numpy as np
import pytest
import torch
from helpers import TINY, python, weights
from hypothesis import given
from hypothesis import strategies as st
from plans import CPU, LEVELS, plans_of
from run_jobs import stopped_after

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.distributed.world import World
from fastnoisy.loading import choice, trials
from fastnoisy.loading.batches import Stream
from fastnoisy.loading.cache import CachedDecoder
from fastnoisy.loading.cpu_decoder import CpuDecoder
from fastnoisy.loading.loader import choose_decoder
from fastnoisy.models.backbone import Backbone
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training import building, decoder_choice
from fastnoisy.training.sizing import Footprint, footprint, gpu_batch_size

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py has the GPU's side")


@pytest.mark.parametrize("source", ["torchvision", "nvjpeg", "nvimgcodec", "dali"])
def test_the_cache_reads_each_image_once_and_crops_the_same_pixels(data, source, monkeypatch):
    dataset, ids = Dataset(data), np.arange(3, 40, 3)
    (plan,), (other,) = (plans_of(dataset, [Stream(own, len(own))]) for own in (ids, ids + 1))
    cache = CachedDecoder(choose_decoder(source, CPU)(dataset, LEVELS, 2), dataset, ids, World(CPU))
    expected = CpuDecoder(dataset, LEVELS, 1).decode(plan)
    assert torch.equal(cache.decode(other), CpuDecoder(dataset, LEVELS, 1).decode(other))
    monkeypatch.setattr(dataset, "read_many", None)
    assert (cache.decode(plan) - expected).abs().max() <= (source == "nvimgcodec")
    assert (cache._crop_with_triton(plan, np.searchsorted(ids, plan.ids)) - expected).abs().max() < 2


def test_the_cache_changes_no_weight_on_two_ranks(data, tmp_path):
    jobs = [TINY | {"data": str(data), "run": str(tmp_path / cache), "cache": cache} for cache in ("auto", "off")]
    summaries = json.loads(python("tests/support/run_jobs.py", json.dumps(jobs), ranks=2).stdout)
    assert [summary["cached"] for summary in summaries] == [True, False]
    torch.testing.assert_close(weights(tmp_path / "auto"), weights(tmp_path / "off"), rtol=0, atol=0)


def test_a_cache_that_does_not_fit_is_left_off_or_refused(data, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder_choice, "_SMALL", 1000)
    monkeypatch.setattr(decoder_choice, "available_memory", lambda: 1000)
    with pytest.raises(FastnoisyError, match="--cache on needs"):
        fastnoisy.train(data, tmp_path / "run", cache="on", **TINY)
    assert not (tmp_path / "run").exists()
    assert not fastnoisy.train(data, tmp_path / "run", **TINY)["cached"]


def test_trials_survive_a_crash_and_refuse_wrong_pixels(data, monkeypatch):
    wrong = (
        "import sys; from fastnoisy.loading import trials, dali_decoder as d; right = d.DaliDecoder.decode\n"
        "d.DaliDecoder.decode = lambda self, plan: right(self, plan).flip(1); trials.main(*sys.argv[1:])"
    )
    scripts, command = {"nvjpeg": "import ctypes; ctypes.string_at(0)", "dali": wrong}, trials._command
    monkeypatch.setattr(
        trials,
        "_command",
        lambda folder, name: (
            [sys.executable, "-c", scripts[name], folder, name] if name in scripts else command(folder, name)
        ),
    )
    dataset = Dataset(data)
    plans = plans_of(dataset, [Stream(np.arange(8), 4)], size=8)
    found = trials.run_trials(["nvjpeg", "dali", "nvimgcodec"], dataset, plans, CPU, 1)
    assert found["nvjpeg"] == {"fault": "crashed with SIGSEGV"}
    assert found["dali"]["fault"].startswith("differs")
    assert trials.fastest(found) == "nvimgcodec"


def test_the_choice_lasts_until_the_decoder_crashes_the_run(data, tmp_path, monkeypatch):
    rates = {"torchvision": {"images_per_second": 1}, "dali": {"images_per_second": 2}}
    options = TINY | {"epochs": 3, "cache": "off"}
    monkeypatch.setattr(choice, "has_choice", lambda device: True)
    monkeypatch.setattr(choice, "run_trials", lambda *_: rates)
    with stopped_after(1):
        fastnoisy.train(data, tmp_path, **options)
    script = (
        "import ctypes, fastnoisy\n"
        "from fastnoisy.loading import choice, dali_decoder\n"
        "choice.has_choice, choice.run_trials = lambda device: True, None\n"
        "dali_decoder.DaliDecoder.decode = lambda *_: ctypes.string_at(0)\n"
        f"fastnoisy.train({str(data)!r}, {str(tmp_path)!r}, **{options})"
    )
    assert python("-c", script, check=False).returncode == -11
    monkeypatch.setattr(choice, "run_trials", None)
    summary = fastnoisy.train(data, tmp_path, **options)
    assert (summary["loader"], summary["epochs"]) == ("torchvision", 3)
    assert summary["decoder_trials"] == rates | {"dali": {"fault": "crashed during the run"}}


def test_the_footprint_covers_a_measured_step_and_changes_nothing():
    backbone = Backbone("resnet50", pretrained=False, image_size=64)
    before, random_state = {name: t.clone() for name, t in backbone.state_dict().items()}, torch.get_rng_state()
    step = footprint(backbone, torch.bfloat16)
    measured_on_an_h200 = 13.2e9  # timm's eager step on 256 images of 224 px
    assert measured_on_an_h200 < step.of(256 * (224 / 64) ** 2) < 1.5 * measured_on_an_h200
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert backbone.training and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("gigabytes", "ranks", "samples", "expected"),
    [(80, 1, 10**6, 256), (80, 8, 10**6, 2048), (80, 64, 10**7, 8192), (80, 1, 1000, 64), (8, 2, 10**6, 128)],
)
def test_the_batch_size_follows_the_gpus(gigabytes, ranks, samples, expected):
    assert gpu_batch_size(Footprint(5 * 10**8, 65 * 10**6), gigabytes * 10**9, ranks, samples) == expected


@given(each=st.integers(1, 10**9), ranks=st.integers(1, 600), samples=st.integers(1, 10**8))
def test_the_batch_fits_and_divides_among_the_ranks(each, ranks, samples):
    batch = gpu_batch_size(Footprint(0, each), 16 * 10**9, ranks, samples)
    assert batch % ranks == 0
    assert each * batch / ranks <= 16 * 10**9
    assert batch / ranks >= 16


def test_an_unset_batch_size_sets_the_learning_rate_and_stays_on_resume(data, tmp_path, monkeypatch):
    options = TINY | {"batch_size": None}
    monkeypatch.setattr(building, "default_batch_size", lambda *_: 16)
    with stopped_after(1):
        fastnoisy.train(data, tmp_path, **options)
    monkeypatch.undo()
    fastnoisy.train(data, tmp_path, **options)
    recorded = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert (recorded["batch_size"], recorded["lr"]) == (16, pytest.approx(0.002 * (16 / 64) ** 0.5))
