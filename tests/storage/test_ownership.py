"""A command touches only what it owns, and its output appears whole or not at all."""

import itertools
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import contents, write_files
from hypothesis import given
from hypothesis import strategies as st

from fastnoisy import FastnoisyError
from fastnoisy.storage.files import atomic, entries, label_of, scratch_label, scratch_name, write_text
from fastnoisy.storage.locks import exclusive
from fastnoisy.storage.ownership import Output
from fastnoisy.storage.urls import Url

MINE = dict.fromkeys(["notes", ".weights.tmp", ".tmpAb12Cd", f".weights.{'0' * 24}.tmp"], b"mine")


def visible(folder):
    return {name: (folder / name).read_bytes() for name in entries(folder) if not name.startswith(".")}


def write(folder, names, content):
    with Output(folder, "export").replacing(names) as stage:
        write_files(stage, dict.fromkeys(names, content))


@pytest.fixture(params=["disk", "url"])
def folder(request, tmp_path):
    if request.param == "disk":
        return tmp_path
    request.getfixturevalue("s3")
    return Url(f"s3://bucket/owned/{tmp_path.name}")


def test_an_output_replaces_its_own_files_and_no_others(folder):
    (folder / "notes").write_bytes(b"mine")
    write(folder, ["weights", "graph", "config"], b"old")
    write(folder, ["weights", "config"], b"new")
    with pytest.raises(FastnoisyError, match="notes was not written by `fastnoisy export`"):
        write(folder, ["notes", "config"], b"newer")
    with pytest.raises(FastnoisyError, match="config was not written by `fastnoisy audit`"):
        Output(folder, "audit").check(["config"])
    (folder / "config").write_bytes(b"edited")
    with pytest.raises(FastnoisyError, match="config has changed"):
        write(folder, ["weights", "config"], b"newer")
    assert visible(folder) == {"notes": b"mine", "weights": b"new", "config": b"edited"}


def test_a_growing_output_claims_its_names_first(folder):
    output = Output(folder, "shard")
    (folder / "train-20.tar").write_bytes(b"mine")
    with pytest.raises(FastnoisyError, match=r"train-20\.tar was not written"):
        output.claim([f"train-{n}.tar" for n in range(21)])
    output.claim(["train-0.tar"])
    write_text(folder / "train-0.tar", "a rank's")
    with output.adding("index") as path:
        path.write_text("index")
    Output(folder, "shard").remove(["train-0.tar", "train-20.tar"])
    assert (output.owned(), visible(folder)) == ({"index"}, {"train-20.tar": b"mine", "index": b"index"})


def test_a_kill_at_any_step_mixes_nothing_and_the_next_run_recovers(tmp_path):
    """The folder is copied before each change to it, which is what a kill there would leave."""
    live, numbers = write_files(tmp_path / "live", MINE), itertools.count()
    write(live, ["weights", "graph", "config"], b"old")

    def after_a_copy(change):
        def changed(*arguments, **options):
            shutil.copytree(live, tmp_path / f"killed-{next(numbers)}")
            return change(*arguments, **options)

        return changed

    with ExitStack() as stack:
        for name in ("replace", "unlink", "rmdir"):
            stack.enter_context(patch.object(os, name, after_a_copy(getattr(os, name))))
        write(live, ["weights", "config"], b"new")
    assert next(numbers) > 7
    whole = dict.fromkeys(["weights", "graph", "config"], b"old"), dict.fromkeys(["weights", "config"], b"new")
    for killed in tmp_path.glob("killed-*"):
        files = visible(killed)
        del files["notes"]
        assert files in whole or ("config" not in files and len(set(files.values())) <= 1)
        write(killed, ["weights", "config"], b"new")
        assert contents(killed) == contents(live)
    assert MINE.items() <= contents(live).items()


def test_a_file_that_appears_during_the_work_survives(tmp_path):
    with pytest.raises(FastnoisyError, match="not written"), Output(tmp_path, "predict").replacing(["out"]) as stage:
        write_files(stage, {"out": "ours"})
        write_files(tmp_path, {"out": "mine"})
    assert contents(tmp_path) == {"out": b"mine"}


def test_a_link_is_the_users_even_to_our_own_bytes(tmp_path):
    write(tmp_path, ["weights"], b"old")
    (tmp_path / "weights").rename(tmp_path / "archived")
    (tmp_path / "weights").symlink_to("archived")
    with pytest.raises(FastnoisyError, match="has changed"):
        write(tmp_path, ["weights"], b"new")
    assert (tmp_path / "weights").readlink() == Path("archived")


def test_a_sweep_takes_only_this_outputs_scraps(tmp_path):
    live, output = write_files(tmp_path / "live", MINE), Output(tmp_path / "live", "train")
    with output.adding("weights") as path, atomic(live / "weights") as ours, atomic(live / "table") as others:
        for temporary in (path, path.with_name(".tmpXy34Zw"), ours, others):
            temporary.write_text("half")
        killed = shutil.copytree(live, tmp_path / "killed")
    Output(killed, "train").sweep()
    assert entries(killed).keys() == {*MINE, output.record.name, others.name}


@given(st.text(min_size=1, max_size=80))
def test_a_temporary_name_proves_itself(target):
    name = scratch_name(target)
    assert scratch_label(name) == label_of(target)
    assert scratch_label(".x" + name[1:]) is None
    assert len(os.fsencode(name)) <= 255


def test_a_users_lock_file_survives(folder):
    (folder / ".lock").write_bytes(b"mine")
    with exclusive(folder):
        pass
    assert (folder / ".lock").read_bytes() == b"mine"
