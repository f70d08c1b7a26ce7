"""auto's targets and kept weights are written once, and stay as long as a checkpoint needs them."""

import shutil
from unittest.mock import patch

import micro_model  # noqa: F401
import pytest
import torch
from run_jobs import stopped_after
from runs import assert_same_weights, train

from fastnoisy import FastnoisyError
from fastnoisy.methods import sample_table
from fastnoisy.storage import arrays
from fastnoisy.training import attachments, checkpoints
from fastnoisy.training.run_folder import RunFolder

OPTIONS = {"method": "auto", "model": "micro_cnn", "epochs": 4}
"""From scratch, the targets are refreshed after each of the first three epochs."""


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    """A finished run, and one that stopped with two checkpoints whose targets differ."""
    folder = tmp_path_factory.mktemp("attachments")
    train(data, folder / "whole", **OPTIONS)
    with stopped_after(2):
        train(data, folder / "cut", **OPTIONS)
    return folder


@pytest.fixture
def cut(runs, tmp_path):
    return RunFolder(shutil.copytree(runs / "cut", tmp_path / "cut"))


def targets_of(checkpoint):
    return checkpoint.parent / attachments.named_by(checkpoint)["method/targets."]


def test_a_checkpoint_holds_nothing_for_each_sample_and_only_needed_attachments_stay(runs):
    for run in ("whole", "cut"):
        folder = RunFolder(runs / run)
        needed = {name for path in folder.checkpoints() for name in attachments.named_by(path).values()}
        assert {path.name for path in folder.path.glob("state-*")} == needed != set()
        state, _ = checkpoints.read(folder.checkpoints()[-1])
        assert [name for name in state if name.startswith("method/")] == ["method/teacher_share"]


def test_unchanged_targets_are_written_once_even_across_a_resume(runs, cut, data, monkeypatch):
    monkeypatch.setattr(arrays, "SMALLEST_SHARED", 0)
    with patch.object(attachments, "write_tensors", wraps=attachments.write_tensors) as write:
        with stopped_after(3):
            train(data, cut.path, **OPTIONS)
        train(data, cut.path, **OPTIONS)
    assert [call.args[0].name[:14] for call in write.call_args_list].count("state-targets-") == 1
    assert len(set(map(targets_of, cut.checkpoints()))) == 1
    assert_same_weights(cut.path, runs / "whole")


@pytest.mark.parametrize("fault", ["flipped", "missing"])
def test_a_run_falls_back_from_a_checkpoint_whose_targets_are_damaged(runs, cut, data, fault, capsys):
    path = targets_of(cut.checkpoints()[-1])
    content = path.read_bytes()
    path.unlink()
    if fault == "flipped":
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with stopped_after(2):
        train(data, cut.path, **OPTIONS)
    assert path.name in capsys.readouterr().err
    attachments.read(path)  # it was computed and written again
    train(data, cut.path, **OPTIONS)
    assert_same_weights(cut.path, runs / "whole")


def test_with_no_whole_targets_a_run_refuses_and_deletes_nothing(cut, data):
    for path in cut.checkpoints():
        targets_of(path).unlink()
    before = set(cut.path.iterdir())
    with pytest.raises(FastnoisyError, match=r"state-targets-\w+\.safetensors is missing"):
        train(data, cut.path, **OPTIONS)
    assert set(cut.path.iterdir()) == before


def test_only_the_runs_own_attachments_go_and_none_while_a_checkpoint_is_unreadable(cut):
    older = cut.checkpoints()[0]
    unneeded = targets_of(older)
    foreign = shutil.copyfile(unneeded, cut.path / f"state-targets-{'0' * 32}.safetensors")
    older.write_bytes(b"\xff" * 100)
    attachments.remove_unneeded(cut)
    assert unneeded.exists()
    older.unlink()
    attachments.remove_unneeded(cut)
    assert (unneeded.exists(), foreign.exists()) == (False, True)
    checkpoints.read_whole(cut.checkpoints()[0])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_checkpoint_with_its_targets_inside_resumes_as_released_formats_have_them(runs, cut, data, is_sparse):
    newest = cut.checkpoints()[-1]
    state, position = checkpoints.read_whole(newest)
    values = torch.cat([state["method/targets.values"], torch.zeros(1, 4)])  # they had a row for filler
    state["method/targets.values"] = values
    if is_sparse:
        state["method/targets.values"] = values.flip(1)
        state["method/targets.columns"] = torch.tensor([3, 2, 1, 0], dtype=torch.int32).repeat(len(values), 1)
    checkpoints.write(cut, newest, checkpoints.copied(state), position)
    cut.output.remove([cut.checkpoints()[0].name, *cut.attachments()])
    train(data, cut.path, **OPTIONS)
    assert_same_weights(cut.path, runs / "whole")


def test_sparse_targets_are_saved_and_resumed(data, tmp_path, monkeypatch):
    monkeypatch.setattr(sample_table, "BUDGET", 0)
    monkeypatch.setattr(sample_table, "_FEWEST_KEPT", 1)
    options = OPTIONS | {"epochs": 2}
    train(data, tmp_path / "whole", **options)
    with stopped_after(1):
        train(data, tmp_path / "cut", **options)
    state, _ = checkpoints.read_whole(RunFolder(tmp_path / "cut").checkpoints()[-1])
    assert state["method/targets.columns"].shape == (104, 1)
    train(data, tmp_path / "cut", **options)
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")
