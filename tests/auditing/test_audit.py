"""The kinds of trouble that an audit finds, and the user's own features and probabilities."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reviewing
from helpers import write_files
from hypothesis import given
from hypothesis import strategies as st
from reviewing import NAMES, PATHS, POOR, SUSPECTS, TRAIN, TRUTH, UNLABELLED, WRONG, features, rows_of

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.auditing.alike_classes import find_alike_classes
from fastnoisy.auditing.decisions import find_samples
from fastnoisy.auditing.image_quality import find_poor_images
from fastnoisy.auditing.near_duplicates import group_duplicates
from fastnoisy.auditing.ranking import rank_labels
from fastnoisy.auditing.sketches import nearest_neighbours
from fastnoisy.cli import main
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.labels import Labels
from fastnoisy.storage.csv_writing import from_text


def issues(out):
    return {from_text(row["path"]): row for row in rows_of(out / "issues.csv")}


def with_kind(out, kind):
    return {path for path, row in issues(out).items() if kind in row["issues"].split()}


def probabilities():
    return np.eye(3)[np.arange(len(PATHS)) % 3] * 0.94 + 0.02


def test_each_kind_of_trouble_is_found_and_counted(troubled):
    out = troubled / "audit"
    expected = {kind: {path} for kind, path in POOR.items()} | {
        "wrong_label": SUSPECTS,
        "unlabelled": UNLABELLED,
        "junk": set(),
        "conflicting_duplicate": set(reviewing.SIMILAR_WITH_OTHER_LABEL),
        "cross_split_duplicate": set(reviewing.SIMILAR_TO_TEST),
        "near_duplicate": {*reviewing.SIMILAR_TO_TEST, *reviewing.SIMILAR_WITH_OTHER_LABEL},
    }
    summary = json.loads((out / "audit.json").read_text())
    assert summary["kinds"] == {kind: len(paths) for kind, paths in expected.items()}
    assert {kind: with_kind(out, kind) for kind in expected} == {
        kind: paths & set(PATHS[:TRAIN]) for kind, paths in expected.items()
    }
    assert {path: from_text(issues(out)[path]["suggested_label"]) for path in UNLABELLED} == {
        path: TRUTH[path] for path in UNLABELLED
    }
    assert (summary["flagged"], summary["suspects"], summary["alike_classes"]) == (48, 46, [])
    assert summary["noise_rate"] == pytest.approx(48 / 237, abs=0.01)
    assert sorted({row["split"], row["other_split"]} == {"train"} for row in rows_of(out / "near_duplicates.csv")) == [
        False,
        True,
    ]


def test_junk_is_suggested_as_junk_and_as_no_class(troubled, tmp_path, monkeypatch):
    [sample] = find_samples(Dataset(troubled / "data"), [PATHS[5]])

    def with_junk(*arguments):
        ranking = rank_labels(*arguments)
        return replace(ranking, junk_probability=0.75 * (ranking.ids == sample))

    monkeypatch.setattr("fastnoisy.auditing.examination.rank_labels", with_junk)
    summary = fastnoisy.audit(troubled / "data", tmp_path, features=troubled / "features.npz")
    row = issues(tmp_path)[PATHS[5]]
    assert (row["suggested_label"], row["junk_probability"], row["issues"]) == ("", "0.75", "junk")
    assert (summary["kinds"]["junk"], summary["suspects"]) == (1, len(SUSPECTS))
    [task] = [
        task for task in json.loads((tmp_path / "label_studio.json").read_text()) if task["data"]["path"] == PATHS[5]
    ]
    assert task["predictions"][0]["result"][0]["value"] == {"choices": ["junk"]}


def test_a_split_with_only_verified_labels_has_no_suspects(troubled, tmp_path):
    rows = [{"path": path, "label": TRUTH[path]} for path in PATHS[30:60]]
    rows += [{"path": path, "true_label": TRUTH[path], "split": "test"} for path in PATHS[:9]]
    source = shutil.copytree(troubled / "source", tmp_path / "source")
    write_files(source, {"labels.jsonl": "\n".join(map(json.dumps, rows))})
    fastnoisy.shard(source / "labels.jsonl", tmp_path / "data", workers=1)
    options = {"split": "test", "features": tmp_path / "own.npz"}
    np.savez(options["features"], features=features()[np.r_[:9, 30:60]], paths=PATHS[:9] + PATHS[30:60])
    summary = fastnoisy.audit(tmp_path / "data", tmp_path / "out", **options)
    assert (summary["samples"], summary["suspects"], with_kind(tmp_path / "out", "blank")) == (0, 0, {POOR["blank"]})
    np.savez(options["features"], features=features()[:9], paths=PATHS[:9])
    with pytest.raises(FastnoisyError, match="that the file covers"):
        fastnoisy.audit(tmp_path / "data", tmp_path / "out", **options)


def test_the_test_split_is_audited_from_the_command_line(troubled, tmp_path, capsys):
    main(["audit", str(troubled / "data"), str(tmp_path), "--split", "test", "--features", f"{troubled}/features.npz"])
    assert issues(tmp_path).keys() == set(PATHS[TRAIN:])
    assert with_kind(tmp_path, "wrong_label") == WRONG & set(PATHS[TRAIN:])
    printed = " ".join(capsys.readouterr().out.split())
    assert "of the 30 given labels in test" in printed
    assert "wrong label 6" in printed


def save_parquet(file, matrix, paths):
    pq.write_table(pa.table({"path": paths, "embedding": matrix.tolist()}), file)


def save_with_list(file, matrix, paths):
    np.save(file, matrix)
    file.with_suffix(".txt").write_text("\n".join(paths))


def save_by_class(file, matrix, paths):
    pq.write_table(pa.table({"path": paths} | dict(reversed(list(zip(NAMES, matrix.T, strict=True))))), file)


def save_with_classes(file, matrix, paths):
    np.savez(file, pred_probs=matrix, paths=paths, classes=NAMES)


@pytest.mark.parametrize(
    ("option", "name", "save"),
    [
        ("features", "own.parquet", save_parquet),
        ("features", "own.npy", save_with_list),
        ("probabilities", "own.parquet", save_by_class),
        ("probabilities", "own.npz", save_with_classes),
    ],
)
def test_the_users_files_give_the_same_suspects(troubled, tmp_path, option, name, save):
    matrix = features() if option == "features" else probabilities()
    save(tmp_path / name, matrix[TRAIN - 1 :: -1], PATHS[TRAIN - 1 :: -1])
    fastnoisy.audit(troubled / "data", tmp_path / "out", **{option: tmp_path / name})
    assert with_kind(tmp_path / "out", "wrong_label") == SUSPECTS


def test_the_file_of_embed_gives_the_encoders_audit(data, tmp_path, pretrained_model):
    fastnoisy.embed(data, tmp_path / "features.parquet", model=pretrained_model)
    own = fastnoisy.audit(data, tmp_path / "own", features=tmp_path / "features.parquet")
    direct = fastnoisy.audit(data, tmp_path / "direct", model=pretrained_model)
    assert own["kinds"] == direct["kinds"]
    assert own["noise_rate"] == pytest.approx(direct["noise_rate"], abs=1e-3)


def test_a_bare_array_follows_the_data_sets_order_and_outlasts_a_review(workplace):
    dataset = Dataset(workplace / "data")
    rows = [PATHS.index(path) for path in dataset.keys(dataset.split("train"))]
    np.save(workplace / "bare.npy", probabilities()[rows][:, [NAMES.index(name) for name in dataset.classes]])
    decisions = [{"path": PATHS[5], "action": "drop"}, {"path": PATHS[10], "action": "new_class", "label": "hat"}]
    write_files(workplace, {"decisions.jsonl": "\n".join(map(json.dumps, decisions))})
    fastnoisy.relabel(workplace / "data", workplace / "decisions.jsonl")
    fastnoisy.audit(workplace / "data", workplace / "audit", probabilities=workplace / "bare.npy")
    assert with_kind(workplace / "audit", "wrong_label") == SUSPECTS - {PATHS[5], PATHS[10]}


def with_nan():
    matrix = features()
    matrix[4, 2] = np.nan
    return matrix


@pytest.mark.parametrize(
    ("option", "arrays", "message"),
    [
        ("features", {"features": with_nan(), "paths": PATHS}, "Row 4 .* NaN"),
        ("features", {"features": features()[0]}, "its shape is"),
        ("features", {"features": features()[:7]}, "has 7 rows, but the train split has 240"),
        ("features", {"features": features()[:TRAIN]}, "another order"),
        ("features", {"features": features()[:9], "paths": PATHS}, "one row for each"),
        ("features", {"features": features()[1:], "paths": PATHS[1:]}, "no row for 1 samples"),
        ("features", {"features": features(), "paths": ["else.png", *PATHS[1:]]}, "such as 'else.png'"),
        ("features", {"features": features(), "paths": [PATHS[1], *PATHS[1:]]}, "several rows"),
        ("features", {"features": features(), "paths": np.array(PATHS, object)}, "no pickle"),
        ("features", {"a": features(), "b": features()}, "no array called `features`"),
        ("probabilities", {"logits": features(), "paths": PATHS}, "softmax"),
        ("probabilities", {"p": np.full((len(PATHS), 2), 0.5), "paths": PATHS}, "each of 3 classes"),
        ("probabilities", {"p": probabilities(), "paths": PATHS, "classes": [*NAMES[:2], "hat"]}, "class 'hat'"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(troubled, tmp_path, option, arrays, message):
    np.savez(tmp_path / "own.npz", **arrays)
    with pytest.raises(FastnoisyError, match=message):
        fastnoisy.audit(troubled / "data", tmp_path / "out", **{option: tmp_path / "own.npz"})
    assert not (tmp_path / "out/audit.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "a.npy", "model": "resnet18"}, "do not go together"),
        ({"features": np.zeros((2, 2))}, "find_label_issues"),
        ({"features": "absent.npy"}, "does not exist"),
        ({"split": "val"}, "no val split"),
    ],
)
def test_faulty_options_are_refused(troubled, tmp_path, options, message):
    with pytest.raises(FastnoisyError, match=message):
        fastnoisy.audit(troubled / "data", tmp_path, **options)


@pytest.mark.parametrize("name", ["own.npy", "own.npz", "own.parquet"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", b"text"])
def test_a_damaged_file_is_refused(troubled, tmp_path, name, content):
    with pytest.raises(FastnoisyError, match=name):
        fastnoisy.audit(troubled / "data", tmp_path / "out", features=write_files(tmp_path, {name: content}) / name)


def test_small_smooth_images_are_no_fault_where_all_are_so(data):
    dataset = Dataset(data)
    assert not any(map(len, find_poor_images(dataset, np.arange(len(dataset))).values()))


def test_images_are_measured_once(troubled, tmp_path, monkeypatch):
    monkeypatch.delattr("fastnoisy.auditing.image_quality.measure")
    dataset = Dataset(shutil.copytree(troubled / "data", tmp_path / "data"))
    found = find_poor_images(dataset, dataset.split("train"))
    assert {kind: dataset.keys(ids) for kind, ids in found.items()} == {kind: [path] for kind, path in POOR.items()}


def test_two_names_for_one_class_are_found_but_not_mere_confusion():
    rng = np.random.default_rng(0)
    truth = np.arange(2000) % 5
    sketches = (20 * rng.normal(size=(5, 16))[truth] + rng.normal(0, 10, (2000, 16))).astype(np.int8)
    is_changed = rng.random(2000) < 0.5
    unverified = np.full(2000, -1)
    halved = np.where((truth == 0) & is_changed, 5, truth)
    assert find_alike_classes(sketches, Labels(halved, unverified)) == [(0, 5)]
    confused = np.where((truth < 2) & (rng.random(2000) < 0.25), 1 - truth, truth)
    assert find_alike_classes(sketches, Labels(confused, unverified)) == []
    mixed = np.where((truth < 2) & is_changed, 1 - truth, truth)
    assert find_alike_classes(sketches, Labels(mixed, unverified)) == [(0, 1)]
    assert find_alike_classes(sketches, Labels(mixed, np.where(np.arange(2000) < 100, truth, -1))) == []
    assert find_alike_classes(rng.permutation(sketches), Labels(truth, unverified)) == []


def test_copies_and_similar_pairs_join_into_groups_that_touch_the_split():
    copies = np.array([7, 7, 8, 9, 9, 10])
    is_audited = np.array([False, False, True, False, False, True])
    found = group_duplicates(copies, np.arange(6), np.array([[0, 1], [1, 2]]), np.array([0.99, 0.98]), is_audited)
    assert (found.groups.tolist(), found.pairs.tolist()) == ([0, 0, 0, -1, -1, -1], [[0, 1], [1, 2]])


@given(st.integers(0, 100), st.integers(1, 40))
def test_neighbours_are_those_of_a_full_search(seed, samples):
    sketches = np.random.default_rng(seed).integers(-99, 99, (samples, 6), np.int8)
    scores = sketches.astype(int) @ sketches.astype(int).T
    np.fill_diagonal(scores, 0)
    expected = [[other for other in np.argsort(-row, kind="stable")[:3] if row[other] > 0] for row in scores]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastnoisy.auditing.sketches._ROWS_AT_ONCE", 7)
        assert nearest_neighbours(sketches, np.arange(samples), 3) == expected
