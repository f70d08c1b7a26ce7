import io
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import colour_of, noisy_rows
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from plans import CPU, LEVELS, plans_of
from torchvision.transforms.v2 import functional as transforms

from fastnoisy import FastnoisyError
from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Stream
from fastnoisy.loading.cpu_decoder import CpuDecoder
from fastnoisy.loading.crops import random_windows
from fastnoisy.loading.loader import Loader, choose_decoder, usable_decoders
from fastnoisy.loading.order import evaluation_plans
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset

DECODERS = pytest.mark.parametrize("decoder", ["torchvision", "dali"])


@pytest.fixture(scope="module")
def dataset(data):
    return Dataset(data)


def global_batches(dataset, streams, ranks, accumulation, order):
    """Return, for each step, the real rows of all ranks as (stream, id, window, flip, share of the mean)."""
    steps = {}
    for rank in range(ranks):
        for number, plan in enumerate(plans_of(dataset, streams, rank, ranks, accumulation=accumulation, order=order)):
            stream = np.repeat(range(len(streams)), plan.rows)
            rows = zip(
                stream, plan.ids, plan.windows.tolist(), plan.flips, (plan.weights / ranks).round(5), strict=True
            )
            steps.setdefault(number // accumulation, []).extend(row for row in rows if row[4])
    return [sorted(rows) for rows in steps.values()]


@given(samples=st.integers(1, 70), batch=st.integers(1, 20), ranks=st.integers(1, 5), accumulation=st.integers(1, 3))
@pytest.mark.parametrize("order", ["global", "shards"])
def test_global_batches_do_not_depend_on_the_ranks(dataset, order, samples, batch, ranks, accumulation):
    streams = [Stream(np.arange(samples), batch), Stream(np.arange(3), 2, draws=2 * (samples // batch) or 1)]
    batches = global_batches(dataset, streams, ranks, accumulation, order)
    assert batches == global_batches(dataset, streams, 1, 1, order)
    assert sorted(row[1] for rows in batches for row in rows if row[0] == 0) == list(range(samples))


@DECODERS
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_sample_comes_once_with_its_own_pixels(dataset, decoder, ranks):
    """Train has 2 shards, so 3 ranks are more than there are shards."""
    truth, seen = [noisy_rows()[int(key[:4])][0] for key in dataset.keys()], []  # noqa: SIM118
    loader = Loader(dataset, LEVELS, choose_decoder(decoder, CPU))
    for rank in range(ranks):
        for batch in list(loader.batches(plans_of(dataset, [Stream(dataset.split("train"), 16)], rank, ranks))):
            seen += batch.ids[batch.weights > 0].tolist()
            colours = torch.tensor([colour_of(truth[sample]) for sample in batch.ids])
            assert (batch.images.mean((2, 3)) - colours).abs().max() < 32
            assert batch.images.is_contiguous(memory_format=torch.channels_last)
    assert sorted(seen) == dataset.split("train").tolist()
    assert loader.decoder.name == decoder


def test_batches_are_mixed_and_differ_between_epochs_and_seeds(dataset):
    streams = [Stream(np.argsort(dataset.labels.best(), kind="stable"), 26)]
    assert all(len(set(dataset.labels.best()[plan.ids])) == 4 for plan in plans_of(dataset, streams))
    firsts = [plans_of(dataset, streams, **change)[0].ids.tolist() for change in ({}, {}, {"epoch": 1}, {"seed": 1})]
    assert [first == firsts[0] for first in firsts] == [True, True, False, False]


@pytest.mark.parametrize("size", [12, 40])
@pytest.mark.parametrize("name", ["dali", "nvjpeg", "nvimgcodec"])
def test_the_decoders_agree(dataset, name, size):
    if name not in usable_decoders(CPU):
        pytest.skip("on the CPU it needs Triton's interpreter")
    plans = plans_of(dataset, [Stream(np.arange(16), 8)], size=size)
    assert all(0 < plan.flips.sum() < 8 for plan in plans)
    reference, other = (choose_decoder(each, CPU)(dataset, LEVELS, 2) for each in ("torchvision", name))
    for plan, batch in zip(plans, [other.decode(plan) for plan in plans], strict=True):
        assert (batch - reference.decode(plan)).abs().mean((1, 2, 3)).max() < 1


def test_the_cpu_decoder_gives_the_pixels_of_pillow_and_torchvision(dataset):
    (plan,) = plans_of(dataset, [Stream(np.arange(10), 10)])
    batch = CpuDecoder(dataset, LEVELS, 2).decode(plan)
    for actual, sample, (left, top, width, height), flip in zip(batch, plan.ids, plan.windows, plan.flips, strict=True):
        image = transforms.pil_to_tensor(Image.open(io.BytesIO(dataset.read(sample))).convert("RGB"))
        expected = transforms.resized_crop(image, top, left, height, width, [16, 16])
        assert (actual - (expected.flip(2) if flip else expected)).abs().max() <= 1


def test_dali_decodes_no_windows_and_hands_over_a_copy(dataset, monkeypatch):
    """Each would be right on the CPU. On a GPU they can segfault, decode on the CPU, or break a graph's capture."""
    monkeypatch.delattr(torch, "from_dlpack")
    decoder = choose_decoder("dali", CPU)(dataset, LEVELS, 1)
    decoder.decode(plans_of(dataset, [Stream(np.arange(4), 4)])[0])
    assert set(re.findall(rb"decoders__[A-Za-z]+", decoder._pipeline.serialize())) == {b"decoders__Image"}


@pytest.mark.parametrize(("fault", "message"), [(lambda x: x.flip(1), "differs"), (lambda x: x.view(5, 5), "failed")])
def test_a_faulty_decoder_is_replaced(dataset, capsys, fault, message):
    class Faulty(CpuDecoder):
        name = "faulty"

        def decode(self, plan):
            return fault(super().decode(plan))

    plans, loader = plans_of(dataset, [Stream(np.arange(24), 8)]), Loader(dataset, LEVELS, Faulty)
    for plan, batch in zip(plans, loader.batches(plans), strict=True):
        assert torch.equal(batch.images, CpuDecoder(dataset, LEVELS, 1).decode(plan))
    assert capsys.readouterr().err.count(f"The faulty decoder {message}") == 1


def test_one_failed_batch_does_not_retire_a_decoder(dataset):
    plans = plans_of(dataset, [Stream(np.arange(64), 8)])

    class Picky(CpuDecoder):
        def decode(self, plan):
            if any(plan is odd for odd in plans[::2]):
                raise RuntimeError("unsupported")
            return super().decode(plan)

    loader = Loader(dataset, LEVELS, Picky)
    assert len(list(loader.batches(plans))) == 8
    assert isinstance(loader.decoder, Picky)


@DECODERS
def test_a_damaged_sample_is_named(data, dataset, tmp_path, decoder):
    copy = shutil.copytree(data, tmp_path / "data")
    with (copy / "train-000000.tar").open("r+b") as file:
        file.seek(dataset.offset[3])
        file.write(bytes(64))
    loader = Loader(Dataset(copy), LEVELS, choose_decoder(decoder, CPU))
    with pytest.raises(FastnoisyError, match=f"{dataset.keys()[3]} in .*train-000000.tar"):
        list(loader.batches(plans_of(dataset, [Stream(np.arange(8), 8)])))


@given(width=st.integers(1, 5000), height=st.integers(1, 5000), area=st.floats(0.01, 1), seed=st.integers())
def test_windows_lie_inside_their_images(width, height, area, seed):
    windows = random_windows(np.tile([width, height], (200, 1)), np.arange(200), area, seed)
    assert (windows >= [0, 0, 1, 1]).all()
    assert (windows[:, :2] + windows[:, 2:] <= [width, height]).all()


@given(samples=st.integers(1, 100), batch_size=st.integers(2, 40), ranks=st.integers(1, 4))
def test_evaluation_counts_each_sample_once(dataset, samples, batch_size, ranks):
    settings, ids = Settings(batch_size=batch_size), np.arange(samples)
    shares = [list(evaluation_plans(dataset, ids, settings, 8, World(CPU, rank, ranks))) for rank in range(ranks)]
    assert len({len(plans) for plans in shares}) == 1
    assert sorted(sample for plans in shares for plan in plans for sample in plan.ids[plan.weights > 0]) == ids.tolist()
