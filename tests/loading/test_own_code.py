"""The public Dataset, loader and webdataset stage, on a data set whose labels have been corrected."""

import pickle
import re
import shutil

import numpy as np
import pytest
import torch
import webdataset
from helpers import ROOT, jpeg, python, write_files
from torchvision.transforms import v2

import fastnoisy
from fastnoisy import Dataset, FastnoisyError, classes, corrections, loader
from fastnoisy.shards import dataset as shards
from fastnoisy.shards import versions
from fastnoisy.shards.format import ABSENT, JUNK

SMALL = {"image_size": 16, "device": "cpu", "workers": 1}
EXPECTED = {f"{n:02d}.jpg": "a" if n % 3 == 0 or n == 2 else "b" for n in range(2, 23)}


@pytest.fixture(scope="module")
def corrected(tmp_path_factory):
    """Of 24 training images, 0 is dropped, 1 is junk, 2 is relabelled and 23 is unlabelled. 0 and 4 are one file."""
    folder = tmp_path_factory.mktemp("own")
    images = {f"{n:02d}.jpg": jpeg(n % 3, n) for n in range(29)} | {"04.jpg": jpeg(0, 0)}
    lines = [f"{n:02d}.jpg,{'' if n == 23 else 'abc'[n % 3]},{'test' if n > 23 else ''},s{n}" for n in range(29)]
    write_files(folder, images | {"labels.csv": "\n".join(["path,label,split,sender", *lines])})
    fastnoisy.shard(folder / "labels.csv", folder / "data", workers=1)
    dataset = shards.Dataset(folder / "data")
    versions.add_version(dataset, np.argsort(dataset.keys())[:3], np.array([ABSENT, JUNK, 0]), {})
    classes(folder / "data", merge=["c=b"])
    return folder / "data"


def test_the_dataset_has_the_current_labels_and_the_sources_columns(corrected):
    dataset = Dataset(corrected, "train")
    assert {path: dataset.classes[label] for path, (_, label) in zip(dataset.paths, dataset, strict=True)} == EXPECTED
    assert dataset.column("sender") == [f"s{int(path[:2])}" for path in dataset.paths]
    assert (dataset[-1][0].mode, dataset[-1][0].size) == ("RGB", (24, 20))
    assert sorted(Dataset(corrected, with_unlabelled=True).labels)[:2] == [-1, 0]
    assert (len(Dataset(corrected, label_version=0)), Dataset(corrected, label_version=1).classes) == (23, list("abc"))
    with pytest.raises(FastnoisyError, match="no labelled sample in val"):
        Dataset(corrected, "val")


def test_the_dataset_works_in_forked_and_in_spawned_workers(corrected):
    dataset = Dataset(corrected, "train", v2.PILToTensor())
    batches = list(torch.utils.data.DataLoader(dataset, 8, num_workers=1, multiprocessing_context="fork"))
    sent = pickle.loads(pickle.dumps(dataset))  # which is how a spawned worker gets it
    assert torch.equal(torch.cat([images for images, _ in batches]), torch.stack([image for image, _ in sent]))
    assert torch.cat([labels for _, labels in batches]).tolist() == dataset.labels.tolist()


def test_a_dataset_in_object_storage_can_be_sent_to_a_worker(corrected):
    import fsspec

    fsspec.filesystem("memory").put(str(corrected), "/own-code", recursive=True)
    sent = pickle.loads(pickle.dumps(Dataset("memory://own-code")))
    assert sent[3] == Dataset(corrected)[3]
    fsspec.filesystem("memory").rm("/own-code", recursive=True)


def on_ranks(monkeypatch, ranks, *arguments, **options):
    """Return each rank's batches."""
    found = []
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: False)  # DeepSpeed's tests leave a group of one
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        batches = loader(*arguments, **SMALL | options)
        found.append(list(batches))
        assert len(found[-1]) == len(batches)
    return found


@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 8), (3, 8), (3, 7), (2, 64)])
def test_the_ranks_share_each_batch_and_see_each_sample_once(corrected, monkeypatch, ranks, batch_size):
    [alone] = on_ranks(monkeypatch, 1, corrected, "train", batch_size, augment="trivial")
    shared = on_ranks(monkeypatch, ranks, corrected, "train", batch_size, augment="trivial")
    for whole, *parts in zip(alone, *shared, strict=True):
        assert all(len(part.ids) for part in parts)
        for name in ("images", "labels", "ids"):
            torch.testing.assert_close(torch.cat([getattr(part, name) for part in parts]), getattr(whole, name))
    paths = shards.Dataset(corrected).keys()
    seen = [(paths[n], "ab"[label]) for batch in alone for n, label in zip(batch.ids, batch.labels, strict=True)]
    assert sorted(seen) == sorted(EXPECTED.items())


def test_every_rank_takes_the_last_step_even_with_too_few_samples(corrected, monkeypatch):
    first, second = on_ranks(monkeypatch, 2, corrected, "train", 10)
    assert [len(batch.ids) for batch in first] == [len(batch.ids) for batch in second] == [5, 5, 1]
    with pytest.raises(FastnoisyError, match="multiple of 4"):
        on_ranks(monkeypatch, 4, corrected, "train", 6)


@pytest.mark.parametrize("cache", [False, True])
def test_evaluation_is_in_order_and_repeats_nothing(corrected, monkeypatch, cache):
    shared = on_ranks(monkeypatch, 2, corrected, "test", 4, cache=cache, mean=(0, 0, 0), std=(1, 1, 1), eval_crop=1)
    dataset = Dataset(corrected, "test", v2.Compose([v2.CenterCrop(20), v2.Resize(16), v2.PILToTensor()]))
    images, labels, ids = map(torch.cat, zip(*shared[0], *shared[1], strict=True))
    assert (ids.tolist(), labels.tolist()) == (dataset.ids.tolist(), dataset.labels.tolist())
    torch.testing.assert_close(images, torch.stack([image for image, _ in dataset]) / 255, atol=0.01, rtol=0)


def test_each_pass_is_the_next_epoch(corrected):
    batches = loader(corrected, "train", 21, **SMALL)
    [first], [second] = batches, batches
    assert first.ids.tolist() != second.ids.tolist()
    batches.set_epoch(1)
    assert torch.equal(next(iter(batches)).images, second.images)
    with pytest.raises(FastnoisyError, match="Did you mean 'workers'"):
        loader(corrected, num_workers=2)


def test_the_webdataset_stage_applies_the_corrections(corrected, tmp_path):
    stage = corrections(corrected)
    tar = str(corrected / "train-000000.tar")
    samples = list(webdataset.WebDataset([tar], shardshuffle=False).shuffle(10).compose(stage).decode("pil"))
    paths = shards.Dataset(corrected).keys()
    assert sorted((paths[each["__id__"]], stage.classes[each["cls"]]) for each in samples) == sorted(EXPECTED.items())
    with pytest.raises(FastnoisyError, match="before decode"):
        list(webdataset.WebDataset([tar], shardshuffle=False).decode("pil").compose(stage))
    renamed = shutil.copy(tar, tmp_path / "test-000000.tar")
    with pytest.raises(FastnoisyError, match="own tars"):
        list(webdataset.WebDataset([str(renamed)], shardshuffle=False).compose(stage))


def test_the_ddp_loop_in_the_docs_runs_on_two_ranks(corrected, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-code.md").read_text(), re.DOTALL)
    [code] = [block for block in blocks if "DistributedDataParallel" in block]
    shutil.copytree(corrected, tmp_path / "data")
    (tmp_path / "loop.py").write_text(
        code + "print('weights', sum(each.sum().item() for each in model.parameters()))\n"
    )
    first, second = re.findall(r"weights (-?[\d.]+)", python("loop.py", ranks=2, cwd=tmp_path).stdout)
    assert first == second
