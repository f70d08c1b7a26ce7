"""`shard` and `train` leave alone the user's files, even those that are named like their own."""

import pytest
import torch
from helpers import contents, write_files, write_tar
from life_cycle import add, photo, photos, train
from run_jobs import stopped_after
from safetensors.torch import save

import fastnoisy
from fastnoisy import FastnoisyError

WEIGHTS = save({"weight": torch.ones(3)})
IN_A_RUN = {
    ".notes.tmp": b"mine",
    ".model.safetensors.tmp": b"mine",
    "checkpoint.safetensors": WEIGHTS,
    "checkpoint-1.safetensors": WEIGHTS,
    "checkpoint-000000001.safetensors": WEIGHTS,
    "checkpoint-999999999.safetensors": b"no tensors at all",
    "tensorboard/notes.txt": b"mine",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """An epoch has 3 steps."""
    return add(tmp_path_factory.mktemp("foreign"), "a", photos(range(24)) + photos(range(100, 103), "val"))


@pytest.mark.parametrize("has_record", [True, False])
def test_an_append_keeps_its_source_and_other_tars_in_the_data_set(tmp_path, has_record):
    data = add(tmp_path, "a", photos(range(6)))
    if not has_record:
        (data / ".fastnoisy-shard.json").unlink()  # as in a data set of release 0.2.0
    source = write_tar(data / "train-000001.tar", {"0.jpg": photo(50), "0.cls": b"2"})
    mine = {"train-7.tar": b"mine", "val-000000.tar": b"mine", ".notes.tmp": b"mine", source.name: source.read_bytes()}
    write_files(data, mine)
    assert fastnoisy.shard(source, data, append=True)["splits"]["train"]["samples"] == 7
    add(tmp_path, "b", photos([60], "val"))
    assert mine.items() <= contents(data).items()
    assert fastnoisy.inspect(data, verify=True)["splits"]["val"]["samples"] == 1


@pytest.mark.parametrize("has_record", [True, False])
def test_train_neither_resumes_from_nor_prunes_the_users_checkpoints(data, tmp_path, has_record):
    write_files(tmp_path, IN_A_RUN)
    with stopped_after(1):
        train(data, tmp_path, epochs=4)
    if not has_record:
        (tmp_path / ".fastnoisy-train.json").unlink()
    assert train(data, tmp_path, epochs=4)["steps"] == 12
    assert IN_A_RUN.items() <= contents(tmp_path).items()
    ours = {path.name for path in tmp_path.glob("checkpoint*")} - IN_A_RUN.keys()
    assert ours == {"checkpoint-000000009.safetensors", "checkpoint-000000012.safetensors"}


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-000000003.safetensors",
        "best.safetensors",
        "metrics.jsonl",
        "summary.json",
        "images.parquet",
        "run.json",
    ],
)
def test_train_refuses_to_write_over_a_file_of_the_users(data, tmp_path, name):
    write_files(tmp_path, {name: b'{"mine": 1}'})
    for _ in range(2):  # the first attempt must not make it ours
        with pytest.raises(FastnoisyError, match=name):
            train(data, tmp_path)
    assert (tmp_path / name).read_bytes() == b'{"mine": 1}'
