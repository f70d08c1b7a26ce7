import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from helpers import python, write_table

import fastnoisy
from fastnoisy.distributed.world import World
from fastnoisy.features import Encoder, default_encoder, store, stored_features
from fastnoisy.loading.cpu_decoder import CpuDecoder
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.order import centre_plan
from fastnoisy.shards.dataset import Dataset

ALONE = World(torch.device("cpu"))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNOISY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def computed(monkeypatch):
    """How many images each call has had to compute."""
    counts, compute = [], store._compute
    monkeypatch.setattr(
        store, "_compute", lambda data, ids, *rest: (counts.append(len(ids)), compute(data, ids, *rest))
    )
    return counts


def features_of(data, model, **options):
    dataset = Dataset(data)
    ids = np.arange(len(dataset))
    return stored_features(dataset, ids, Encoder(model), ALONE, **options).read(ids)


def test_features_are_the_models_own_in_any_order(data, pretrained_model):
    dataset, encoder = Dataset(data), Encoder(pretrained_model)
    stored = stored_features(dataset, np.arange(0, 100, 2), encoder, ALONE)
    ids, backbone = np.array([98, 0, 40, 0]), encoder.backbone.eval()
    decoder = CpuDecoder(dataset, Pixels(backbone.mean, backbone.std, torch.float32, ALONE.device), 1)
    expected = backbone(decoder.decode(centre_plan(dataset, ids, 1, 32))).detach()
    assert stored.read(ids).dtype == np.float16
    assert (stored.tensor(ids) - expected).norm() < 0.03 * expected.norm()
    with pytest.raises(KeyError):
        stored.read(np.array([1]))


def test_an_append_and_a_second_data_set_compute_only_what_is_new(data, tmp_path, pretrained_model, computed):
    before = features_of(data, pretrained_model)
    grown = shutil.copytree(data, tmp_path / "grown")
    source = write_table(tmp_path / "new", [(7, 1, "", "train")] * 10)
    fastnoisy.shard(source, grown, append=True, key_prefix="new/")
    assert (features_of(grown, pretrained_model)[:104] == before).all()
    assert computed == [104, 10]


def test_other_weights_or_another_size_have_features_of_their_own(pretrained_model):
    changed = Encoder(pretrained_model).backbone
    next(changed.parameters()).data += 1
    encoders = [Encoder(pretrained_model), Encoder(pretrained_model, 48), Encoder(pretrained_model, 32, changed)]
    assert len({encoder.key for encoder in encoders}) == 3
    assert Encoder("resnet18", 64).key == Encoder("resnet18.a1_in1k", 64).key != Encoder("resnet18.a2_in1k", 64).key


def test_a_signal_and_a_damaged_part_cost_only_what_is_missing(data, pretrained_model, computed, cache):
    with pytest.raises(fastnoisy.PreemptedError, match="SIGTERM"):
        features_of(data, pretrained_model, stop_signal=lambda: signal.SIGTERM)
    (first,) = cache.rglob("*.arrow")
    whole = features_of(data, pretrained_model)
    first.write_bytes(first.read_bytes()[:-9])
    assert features_of(data, pretrained_model) == pytest.approx(whole, rel=0.03, abs=1e-3)
    assert computed == [104, 78, 26]


def test_ranks_share_the_work_and_each_nodes_cache_gets_all(data, tmp_path, pretrained_model, computed, monkeypatch):
    (tmp_path / "job.py").write_text(
        "import os, numpy, fastnoisy.features as f, fastnoisy.distributed.world as w, fastnoisy.shards.dataset as d\n"
        "os.environ['FASTNOISY_CACHE'] += os.environ['RANK']\n"
        "os.environ['LOCAL_RANK'] = '0'\n"
        f"f.stored_features(d.Dataset({json.dumps(str(data))}), numpy.arange(104), "
        f"f.Encoder({json.dumps(pretrained_model)}), w.join_world())\n"
    )
    python(tmp_path / "job.py", ranks=2)
    alone, shared = features_of(data, pretrained_model), os.environ["FASTNOISY_CACHE"]
    for node in "01":
        monkeypatch.setenv("FASTNOISY_CACHE", shared + node)
        assert features_of(data, pretrained_model) == pytest.approx(alone, rel=0.03, abs=1e-3)
    assert computed == [104]


def test_the_default_encoder_suits_the_hardware(data):
    small, large = (default_encoder(Dataset(data), torch.device(kind)) for kind in ("cpu", "cuda"))
    assert small == Encoder("vit_small_patch14_dinov2.lvd142m", 112)
    assert large == Encoder("vit_base_patch14_dinov2.lvd142m", 224)
