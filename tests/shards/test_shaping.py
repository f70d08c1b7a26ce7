"""Unlabelled and junk samples, merges, other columns, and label versions that change the classes."""

import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, jpeg, write_files
from hypothesis import given
from hypothesis import strategies as st

import fastnoisy
from fastnoisy import FastnoisyError, classes
from fastnoisy.cli.classes import join_repeated_lists
from fastnoisy.settings import Settings
from fastnoisy.shards import versions
from fastnoisy.shards.class_names import ClassChanges, parse_merges
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, JUNK
from fastnoisy.shards.oracle import oracle_labels
from fastnoisy.storage.files import file_entry, write_json
from fastnoisy.training.splits import choose_splits

LABELS = ["cat"] * 8 + ["dog"] * 8 + ["puppy"] * 4 + ["other"] * 3 + ["not sure"] * 2 + [""] * 2 + ["zebra"]


def table(folder, rows, header="label", first=0):
    """Write an image for each row of cells, named by its number."""
    images = {f"{number:03d}.jpg": jpeg(number % 8, number) for number in range(first, first + len(rows))}
    lines = [f"{name},{row}" for name, row in zip(images, rows, strict=True)]
    write_files(folder, images | {f"{first}.csv": "\n".join([f"path,{header}", *lines])})
    return folder / f"{first}.csv"


def states(data):
    """Return each sample's class or state, in the order of the paths."""
    dataset = Dataset(data)
    labels = dataset.labels
    names = np.array([*dataset.classes, "dropped"], object)[labels.best()]
    assert not (labels.unlabelled & labels.junk).any()
    assert (labels.best()[labels.unlabelled | labels.junk] == ABSENT).all()
    names[labels.unlabelled] = "unlabelled"
    names[labels.junk] = "junk"
    names[dataset.labelling.dropped] = "dropped"
    return names[np.argsort(dataset.keys())].tolist()


def decide(data, decisions, **changes):
    """Apply {row number: class, JUNK or ABSENT} as a version."""
    dataset = Dataset(data)
    names = [*dataset.classes, *changes.get("added", [])]
    ids = np.argsort(dataset.keys())[list(decisions)]
    labels = np.array([names.index(label) if isinstance(label, str) else label for label in decisions.values()])
    versions.add_version(dataset, ids, labels, {}, changes=ClassChanges(**changes))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return table(tmp_path_factory.mktemp("pets"), LABELS)


@pytest.fixture(scope="module")
def original(source):
    fastnoisy.shard(source, source.parent / "data", workers=1)
    return source.parent / "data"


@pytest.fixture
def pets(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


def test_shard_shapes_the_labels_and_an_append_remembers_how(source, tmp_path, capsys):
    shape = {
        "unlabelled": ["not sure", "-1", "?", "NA", ""],
        "junk": ["other"],
        "merge": {"puppy": "dog"},
        "min_class_size": 2,
    }
    report = fastnoisy.shard(source, tmp_path / "data", **shape)
    assert states(tmp_path / "data") == ["cat"] * 8 + ["dog"] * 12 + ["junk"] * 3 + ["unlabelled"] * 4 + ["junk"]
    assert report["splits"]["train"] == {
        "samples": 28,
        "given": 20,
        "verified": 0,
        "both": 0,
        "unlabelled": 4,
        "junk": 4,
    }
    assert capsys.readouterr().err.endswith("2 classes: 'cat', 'dog'.\nSplits: train 28 (4 unlabelled, 4 junk).\n")

    later = table(tmp_path, ["puppy", "other", "not sure", "cat", "yak", "ant", "ant"], first=100)
    assert fastnoisy.shard(later, tmp_path / "data", append=True)["classes"] == ["cat", "dog", "ant"]
    assert states(tmp_path / "data")[28:] == ["dog", "junk", "unlabelled", "cat", "junk", "ant", "ant"]
    assert Dataset(tmp_path / "data").current_class("puppy") == "dog"
    with pytest.raises(FastnoisyError, match="fastnoisy classes"):
        fastnoisy.shard(later, tmp_path / "data", append=True, merge=["ant=cat"])

    classes(tmp_path / "data", merge=["ant=cat"], add=["other"])
    fastnoisy.shard(table(tmp_path, ["ant", "other"], first=200), tmp_path / "data", append=True)
    assert states(tmp_path / "data")[35:] == ["cat", "other"]


def test_the_true_label_decides_whether_a_sample_is_junk(tmp_path):
    rows = ["10,,train", "2,,train", "other,2,train", "2,other,train", "other,,val", "2,,val"]
    report = fastnoisy.shard(table(tmp_path, rows, "label,true_label,split"), tmp_path / "data", junk=["other"])
    assert report["classes"] == ["2", "10"]
    assert states(tmp_path / "data") == ["10", "2", "2", "junk", "junk", "2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"junk": ["others"]}, "Did you mean 'other'"),
        ({"merge": ["puppy"]}, "takes OLD=NEW"),
        ({"merge": ["cat=dog", "dog=cat"]}, "into itself"),
        ({"merge": ["puppy=Dog"]}, "only in letter case"),
        ({"merge": ["puppy=dog"], "junk": ["puppy"]}, "Both --merge and --junk"),
        ({"min_class_size": 9}, "Lower it to 8"),
        ({"val_fraction": 0.5, "test_fraction": 0.5}, "nothing for train"),
        ({"group_column": "sender"}, "no columns but"),
    ],
)
def test_bad_shaping_writes_nothing(source, tmp_path, options, message):
    with pytest.raises(FastnoisyError, match=message):
        fastnoisy.shard(source, tmp_path / "data", **options)
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("noise", ["symmetric:1", "instance:1"])
def test_noise_gives_no_label_to_junk_or_unlabelled_samples(source, tmp_path, noise):
    fastnoisy.shard(source, tmp_path, junk=["other"], noise=noise, verified_fraction=0.5)
    assert states(tmp_path)[20:23] + states(tmp_path)[25:27] == ["junk"] * 3 + ["unlabelled"] * 2
    dataset = Dataset(tmp_path)
    ids = dataset.labelled("train")
    assert (dataset.labels.given[ids] != oracle_labels(dataset)[ids]).all()


def test_other_columns_follow_the_ids_through_appends(tmp_path):
    data = tmp_path / "data"
    rows = [f"{n % 2},{n % 2},s{n}" if n != 3 else "1,1," for n in range(6)]
    first = table(tmp_path, rows, "label,truth,Sent By")
    (tmp_path / "001.jpg").write_text("no image")
    fastnoisy.shard(first, data, oracle_column="truth", samples_per_shard=2)
    fastnoisy.shard(table(tmp_path, ["0"], first=10), data, append=True)
    fastnoisy.shard(table(tmp_path, ["1,s20,7"], "label,sent_by,size", first=20), data, append=True)
    dataset = Dataset(data)
    assert dataset.source_columns == ["Sent By", "size"]
    senders = dict(zip(dataset.keys(), dataset.source_column("sent-by").to_pylist(), strict=True))
    assert [senders[key] for key in sorted(senders)] == ["s0", "s2", None, "s4", "s5", None, "s20"]
    assert dataset.source_column("size").to_pylist() == [None] * 6 + ["7"]
    for hidden in ("truth", "label"):
        with pytest.raises(FastnoisyError, match="Unknown column"):
            dataset.source_column(hidden)
    (data / "columns-000000.parquet").write_text("damaged")
    with pytest.raises(FastnoisyError, match="Restore it"):
        dataset.source_column("Sent By")


def test_classes_merges_junks_and_adds_and_can_be_undone(pets):
    before = Dataset(pets)
    splits = choose_splits(before, Settings())
    report = classes(pets, merge={"puppy": "dog", "cat": "Katze"}, junk=["other"], add=["bird"])
    assert report["classes"] == ["Katze", "dog", "not sure", "zebra", "bird"]
    assert states(pets)[:23] == ["Katze"] * 8 + ["dog"] * 12 + ["junk"] * 3
    after = Dataset(pets)
    assert not len(after.labels.with_verified())
    assert [after.current_class(name) for name in ("puppy", "dog", "other", "fish")] == ["dog", "dog", None, None]
    assert choose_splits(after, Settings()).train.tolist() == splits.train.tolist()
    assert classes(pets, merge=["puppy=dog"], junk="other", add="bird")["label_version"] == 1

    classes(pets, merge=["dog=Katze"])
    assert Dataset(pets).current_class("puppy") == "Katze"
    classes(pets, undo=True)
    assert Dataset(pets).fingerprint() == after.fingerprint()
    classes(pets, undo=True)
    assert Dataset(pets).fingerprint() == before.fingerprint()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"junk": ["cats"]}, "Did you mean 'cat'"),
        ({"add": ["puppy"]}, "was merged into 'dog'"),
        ({"merge": ["puppy=cat"]}, "was merged into 'dog'"),
        ({"add": ["CAT"]}, "only in letter case"),
        ({"add": [" "]}, "not blank"),
        ({"merge": ["zebra=other"], "junk": ["other"]}, "Nothing can be merged into 'other'"),
        ({"junk": ["dog", "other", "not sure", "zebra"]}, "would leave 1"),
        ({"add": ["bird"], "undo": True}, "Give it alone"),
    ],
)
def test_a_bad_change_of_classes_changes_nothing(pets, options, message):
    classes(pets, merge=["puppy=dog"])
    before = contents(pets)
    with pytest.raises(FastnoisyError, match=message):
        classes(pets, **options)
    assert contents(pets) == before


def test_decisions_move_samples_between_the_states_and_follow_later_merges(pets):
    decide(pets, {0: JUNK, 1: ABSENT, 2: "puppy", 3: "bird", 25: "cat", 26: ABSENT, 27: "dog"}, added=["bird"])
    assert Dataset(pets).classes == ["cat", "dog", "not sure", "other", "puppy", "bird"]  # zebra was emptied
    classes(pets, merge=["puppy=dog"])
    assert states(pets)[:4] + states(pets)[25:] == ["junk", "dropped", "dog", "bird", "cat", "dropped", "dog"]
    assert Dataset(pets).labels.reviewed.sum() == 4

    decide(pets, {0: "zebra", 3: JUNK}, added=["zebra"])
    dataset = Dataset(pets)
    assert dataset.classes == ["cat", "dog", "not sure", "other", "zebra"]
    assert states(pets)[:4] == ["zebra", "dropped", "dog", "junk"]
    first = dataset.keys().index("000.jpg")
    assert [label for label, _ in dataset.labelling.past_decisions(np.array([first]))[first]] == [4, JUNK]
    assert dataset.classes[dataset.source_labels().given[dataset.keys().index("003.jpg")]] == "cat"


def test_a_version_of_format_2_keeps_the_class_that_it_emptied(pets):
    before = Dataset(pets)
    decisions = {"id": [before.keys().index(key) for key in ("027.jpg", "000.jpg")], "label": [4, None]}
    pq.write_table(pa.table(decisions), pets / "old.parquet")
    entry = file_entry("old.parquet", pets / "old.parquet")
    version = {"version": 1, "parent": 0, "time": "2026-01-01T00:00:00+00:00", "file": entry}
    write_json(pets / versions.HISTORY, {"current": 1, "versions": [version]})
    assert Dataset(pets).classes == before.classes
    assert states(pets)[::27] == ["dropped", "puppy"]
    assert classes(pets, merge=["puppy=dog"])["classes"] == ["cat", "dog", "not sure", "other"]
    assert states(pets)[::27] == ["dropped", "dog"]


def test_an_append_follows_the_label_version_and_moves_no_class_number(pets, tmp_path):
    before = classes(pets, merge=["puppy=dog", "cat=Cat"], junk=["other"], add=["bird"])["classes"]
    later = table(tmp_path, ["puppy", "other", "Cat", "bird", "ant"], first=100)
    assert fastnoisy.shard(later, pets, append=True)["classes"] == [*before, "ant"]
    assert states(pets)[28:] == ["dog", "junk", "Cat", "bird", "ant"]


def test_validation_has_labelled_samples_only_and_training_has_all(tmp_path):
    rows = [f"{label},train" for label in ["a", "b", "", "other"] * 10] + [",val", "other,val"]
    fastnoisy.shard(table(tmp_path, rows, "label,split"), tmp_path / "data", junk=["other"])
    dataset = Dataset(tmp_path / "data")
    splits = choose_splits(dataset, Settings())
    assert splits.held_out
    assert sorted(dataset.labels.best()[splits.val]) == [0, 1]
    labels = splits.training_labels(dataset)
    assert (len(splits.train), labels.unlabelled.sum(), labels.junk.sum()) == (38, 10, 10)
    half = choose_splits(dataset, Settings(train_fraction=0.5)).training_labels(dataset)
    assert (len(half.with_any()), half.unlabelled.sum() + half.junk.sum()) == (9, 10)


@given(names=st.lists(st.text("ab=", min_size=1, max_size=4), min_size=2, max_size=2, unique=True))
def test_a_merge_finds_classes_whose_names_hold_equals_signs(names):
    old, new = names
    if f"{old}={new}" != f"{new}={old}":
        assert parse_merges([f"{old}={new}"], names) == {old: new}


def test_a_repeated_flag_adds_to_its_list():
    arguments = shlex.split("classes data --merge a=b --junk c --json --merge=d=e --junk f g")
    assert " ".join(join_repeated_lists(arguments)) == "classes data --merge a=b d=e --junk c f g --json"
