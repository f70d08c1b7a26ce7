"""An audit's files, and taking decisions in from tables and from Label Studio."""

import csv
import json
import shutil
from contextlib import suppress
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import contents, jpeg, picture, write_files
from hypothesis import example, given
from hypothesis import strategies as st
from reviewing import rows_of
from run_jobs import stopped_after
from runs import assert_same_weights, train, with_column

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.csv_writing import as_text, from_text

NAMES = ["=1+1", '</script><img src=x onerror="document.title=1">', "T-shirt; é"]
PATHS = [f"@{n} <b>'x\",.jpg" for n in range(120)]
TRUTH = [NAMES[n % 3] for n in range(120)]
WRONG = set(range(0, 120, 10))


def reviewed(data, version=None):
    dataset = Dataset(data, version)
    keys, train_ids = dataset.keys(), set(dataset.split("train"))
    labels = {keys[n]: dataset.classes[dataset.labels.verified[n]] for n in np.flatnonzero(dataset.labels.reviewed)}
    return labels | {key: None for n, key in enumerate(keys) if n not in train_ids}


@pytest.fixture(scope="module")
def audited(tmp_path_factory, pretrained_model):
    folder = tmp_path_factory.mktemp("review")
    lines = [json.dumps({"path": path, "label": NAMES[(n + (n in WRONG)) % 3]}) for n, path in enumerate(PATHS)]
    files = {path: jpeg(n % 3, n) for n, path in enumerate(PATHS)} | {"labels.jsonl": "\n".join(lines)}
    fastnoisy.shard(write_files(folder / "source", files) / "labels.jsonl", folder / "data")
    fastnoisy.audit(folder / "data", folder / "audit", model=pretrained_model)
    return folder


@pytest.fixture
def copy(audited, tmp_path):
    return shutil.copytree(audited / "data", tmp_path / "data")


def test_the_table_ranks_the_wrong_labels_first_and_holds_no_formula(audited):
    rows = rows_of(audited / "audit/issues.csv")
    assert list(rows[0])[:5] == ["path", "given_label", "suggested_label", "error_probability", "flagged"]
    assert [row["flagged"] for row in rows] == ["true"] * 12 + ["false"] * 108
    assert {from_text(row["path"]): from_text(row["suggested_label"]) for row in rows} == dict(
        zip(PATHS, TRUTH, strict=True)
    )
    assert not [cell for row in rows for cell in row.values() if cell.startswith(tuple("=@+-"))]


@given(st.text("'=+-@ \ta", max_size=5))
def test_escaping_loses_nothing(text):
    assert from_text(as_text(text)) == text
    assert not as_text(text).lstrip(" ").startswith(tuple("=+-@"))


def test_label_studio_there_and_back(audited, copy, tmp_path):
    tasks = json.loads((audited / "audit/label_studio.json").read_text())
    config = ElementTree.parse(audited / "audit/label_studio.xml")
    assert sorted(choice.get("value") for choice in config.findall("Choices[@name='label']/Choice")) == sorted(NAMES)
    with pytest.raises(FastnoisyError, match="no decision"):
        fastnoisy.relabel(copy, audited / "audit/label_studio.json")
    drop = {"from_name": "action", "to_name": "image", "type": "choices", "value": {"choices": ["drop"]}}
    tasks[0]["annotations"], tasks[1]["annotations"] = tasks[0]["predictions"], [{"result": [drop]}]
    tasks[2]["annotations"] = [{"was_cancelled": True, "result": [drop]}]
    tasks[3]["annotations"] = [{"result": [drop | {"value": {"choices": ["junk"]}}]}]
    first, second, third = (task["data"]["path"] for task in tasks[:3])
    for name, export in (("full.json", tasks), ("min.json", [{"path": third, "label": NAMES[0]}])):
        fastnoisy.relabel(copy, write_files(tmp_path, {name: json.dumps(export)}) / name)
    assert reviewed(copy) == {first: TRUTH[PATHS.index(first)], second: None, third: NAMES[0]}
    assert Dataset(copy).keys(np.flatnonzero(Dataset(copy).labels.junk)) == [tasks[3]["data"]["path"]]


def decide(folder, *rows, header=("path", "action", "label")):
    with (folder / "decisions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return folder / "decisions.csv"


def test_versions_stack_and_can_be_undone_with_no_tar_rewritten(copy, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in copy.iterdir() if path.name != ".lock"}
    fastnoisy.relabel(copy, decide(tmp_path, (PATHS[0], "Relabel", NAMES[0]), (PATHS[1], "drop", "")))
    history = fastnoisy.relabel(
        copy, decide(tmp_path, (PATHS[1], NAMES[2].upper()), (PATHS[2], ""), header=("Path", "Label"))
    )
    assert [(v["parent"], v["relabelled"], v["dropped"]) for v in history["versions"]] == [(0, 1, 1), (1, 1, 0)]
    assert reviewed(copy) == {PATHS[0]: NAMES[0], PATHS[1]: NAMES[2]}
    assert fastnoisy.relabel(copy, undo=True)["current"] == fastnoisy.relabel(copy)["current"] == 1
    assert reviewed(copy) == {PATHS[0]: NAMES[0], PATHS[1]: None}
    assert (fastnoisy.relabel(copy, undo=True)["current"], reviewed(copy)) == (0, {})
    with pytest.raises(FastnoisyError, match="nothing to undo"):
        fastnoisy.relabel(copy, undo=True)
    assert fastnoisy.relabel(copy, use=2)["current"] == 2
    assert {path: path.stat().st_mtime_ns for path in before} == before


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("nowhere.jpg", "drop", ""), "line 3: .* has no sample 'nowhere.jpg'"),
        ((PATHS[1], "relabel", "T-shirt"), "line 3: Unknown class 'T-shirt'. Did you mean 'T-shirt; é'"),
        ((PATHS[1], "new_class", ""), "needs a class"),
        ((PATHS[1], "delete", ""), "Unknown action"),
        ((PATHS[1], "relabel", ""), "needs a class"),
        ((PATHS[1], "accept", NAMES[0]), "keeps the given label"),
        ((PATHS[0], "accept", ""), "another decision on line 2"),
    ],
)
def test_one_bad_row_applies_nothing(copy, tmp_path, row, message):
    with pytest.raises(FastnoisyError, match=message):
        fastnoisy.relabel(copy, decide(tmp_path, (PATHS[0], "drop", ""), row))
    assert fastnoisy.relabel(copy) == {"current": 0, "versions": []}


def test_a_table_marks_junk_and_adds_a_class(copy, tmp_path):
    rows = (PATHS[1], "junk", ""), (PATHS[2], "relabel", "hat"), (PATHS[3], "new class", " hat")
    [version] = fastnoisy.relabel(copy, decide(tmp_path, *rows))["versions"]
    assert (version["junk"], version["relabelled"], version["dropped"]) == (1, 2, 0)
    assert reviewed(copy) == {PATHS[2]: "hat", PATHS[3]: "hat"}
    assert Dataset(copy).keys(np.flatnonzero(Dataset(copy).labels.junk)) == [PATHS[1]]
    assert fastnoisy.relabel(copy, decide(tmp_path, *rows))["current"] == 1
    fastnoisy.relabel(copy, decide(tmp_path, (PATHS[1], "accept", "")))
    assert reviewed(copy)[PATHS[1]] == TRUTH[1]


def test_suggestions_are_no_decisions(audited, copy):
    with pytest.raises(FastnoisyError, match="no decisions"):
        fastnoisy.relabel(copy, audited / "audit/issues.csv")


@pytest.mark.parametrize(
    "header",
    [
        ("path", "label", "probability", "given_label_used", "error"),
        ("path", "label", "other_path", "other_label", "similarity"),
        ("path", "label", "true_label"),
        ("path", "label", "split"),
    ],
)
def test_in_other_tables_of_labels_only_an_action_decides(copy, tmp_path, header):
    with pytest.raises(FastnoisyError, match="no decisions"):
        fastnoisy.relabel(copy, decide(tmp_path, (PATHS[1], NAMES[0]), header=header))
    rows = ("", PATHS[1], NAMES[0]), ("relabel", PATHS[2], NAMES[0])
    fastnoisy.relabel(copy, decide(tmp_path, *rows, header=("action", *header)))
    assert reviewed(copy) == {PATHS[2]: NAMES[0]}


def test_a_repeated_label_verifies_nothing_unless_its_action_says_so(audited, copy, tmp_path):
    source = audited / "source/labels.jsonl"
    fastnoisy.shard(source, tmp_path / "noisy", noise="symmetric:0.5")
    for data in (copy, tmp_path / "noisy"):
        with pytest.raises(FastnoisyError, match="no decisions"):
            fastnoisy.relabel(data, source)
    rows = (PATHS[1], "", NAMES[1]), (PATHS[2], "", NAMES[0]), (PATHS[4], "relabel", NAMES[1])
    fastnoisy.relabel(copy, decide(tmp_path, *rows))
    assert reviewed(copy) == {PATHS[2]: NAMES[0], PATHS[4]: NAMES[1]}


def test_the_decisions_on_another_data_sets_images_are_refused(audited, tmp_path):
    source = shutil.copytree(audited / "source", tmp_path / "source")
    write_files(source, {path: jpeg(n % 3, n + 500) for n, path in enumerate(PATHS)})
    fastnoisy.shard(source / "labels.jsonl", tmp_path / "other")
    task = json.loads((audited / "audit/label_studio.json").read_text())[0]
    export = write_files(tmp_path, {"export.json": json.dumps([task | {"annotations": task["predictions"]}])})
    row = task["data"]["path"], "drop", task["data"]["image_id"]
    for file in (export / "export.json", decide(tmp_path, row, header=("path", "action", "image_id"))):
        with pytest.raises(FastnoisyError, match="another data set's"):
            fastnoisy.relabel(tmp_path / "other", file)


def test_a_column_of_the_users_own_ids_ties_nothing(copy, tmp_path):
    fastnoisy.relabel(copy, decide(tmp_path, (PATHS[1], "drop", "17"), header=("path", "action", "image_id")))
    assert reviewed(copy) == {PATHS[1]: None}


def test_a_longer_save_adds_only_what_is_new_or_changed(copy, tmp_path):
    header, rows = ("path", "action", "label", "decided"), [(PATHS[n], "drop", "", f"t{n + 1}") for n in range(40)]
    fastnoisy.relabel(copy, decide(tmp_path, *rows[:30], header=header))
    rows[1] = PATHS[1], "accept", "", "t99"
    for _ in range(2):
        history = fastnoisy.relabel(copy, decide(tmp_path, *rows, header=header))
        assert [(version["dropped"], version["accepted"]) for version in history["versions"]] == [(30, 0), (10, 1)]


def test_decisions_apply_once_and_undo_no_later_correction(copy, tmp_path):
    first = (PATHS[1], "relabel", NAMES[0]), (PATHS[2], "drop", "")
    for _ in range(2):
        assert fastnoisy.relabel(copy, decide(tmp_path, *first))["current"] == 1
    fastnoisy.relabel(copy, decide(tmp_path, (PATHS[1], "relabel", NAMES[2])))
    with pytest.raises(FastnoisyError, match=r"1 of the decisions .* would undo later corrections"):
        fastnoisy.relabel(copy, decide(tmp_path, *first))
    last = fastnoisy.relabel(copy, decide(tmp_path, *first, (PATHS[3], "accept", "")))["versions"][-1]
    assert [last[name] for name in ("version", "accepted", "relabelled", "dropped")] == [3, 1, 0, 0]
    assert reviewed(copy) == {PATHS[1]: NAMES[2], PATHS[2]: None, PATHS[3]: NAMES[0]}
    fastnoisy.relabel(copy, decide(tmp_path, *first), overrule=True)
    assert reviewed(copy)[PATHS[1]] == NAMES[0]


@example([0, 2, 0], [0, 2, 1])
@given(st.lists(st.integers(0, 2), min_size=1, max_size=4), st.lists(st.integers(0, 3), min_size=1, max_size=6))
def test_the_newest_of_a_pages_saves_holds_in_any_order(audited, tmp_path_factory, minds, order):
    data = shutil.copytree(audited / "data", tmp_path_factory.mktemp("saves") / "data")
    saves = [save % len(minds) for save in order]
    for save in saves:
        row = PATHS[1], "relabel", NAMES[minds[save]], f"t{1000 + save}"
        with suppress(FastnoisyError):
            fastnoisy.relabel(data, decide(data.parent, row, header=("path", "action", "label", "decided")))
    assert reviewed(data) == {PATHS[1]: NAMES[minds[max(saves)]]}


def test_relabel_replaces_no_file_of_the_users(copy, tmp_path):
    mine = dict.fromkeys(["labels-000001.parquet", ".labels.json.tmp", ".lock"], b"mine")
    fastnoisy.relabel(write_files(copy, mine), decide(tmp_path, (PATHS[1], "drop", "")))
    assert reviewed(copy) == {PATHS[1]: None}
    assert mine.items() <= contents(copy).items()
    with pytest.raises(FastnoisyError, match="not written by fastnoisy"):
        fastnoisy.relabel(write_files(copy, {"labels.json": "[1]"}), use=0)


@pytest.mark.parametrize("name", ["report.html", "issues.csv", "audit.json", "label_studio.json"])
def test_an_audit_replaces_no_file_of_the_users(audited, tmp_path, pretrained_model, name):
    before = contents(write_files(tmp_path, {name: "{}", "features/mine.npy": "mine"}))
    with pytest.raises(FastnoisyError, match=f"{name} was not written by"):
        fastnoisy.audit(audited / "data", tmp_path, model=pretrained_model)
    assert contents(tmp_path) == before


def test_an_audit_with_no_record_is_known_by_its_contents(audited, tmp_path, pretrained_model):
    out = shutil.copytree(audited / "audit", tmp_path / "audit", ignore=shutil.ignore_patterns(".fastnoisy-*"))
    other = write_files(shutil.copytree(out, tmp_path / "other"), {"report.html": "mine"})
    assert fastnoisy.audit(audited / "data", out, model=pretrained_model)["flagged"] == 12
    assert not list(out.glob("issues-edited-*"))
    with pytest.raises(FastnoisyError, match=r"report\.html was not written by"):
        fastnoisy.audit(audited / "data", other, model=pretrained_model)


def test_a_run_keeps_its_label_version(copy, tmp_path):
    train(copy, tmp_path / "whole")
    with stopped_after(1):
        train(copy, tmp_path / "cut")
    fastnoisy.relabel(copy, decide(tmp_path, *((PATHS[n], "relabel", TRUTH[n]) for n in WRONG)))
    assert train(copy, tmp_path / "cut")["label_version"] == 0
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")
    assert fastnoisy.eval(tmp_path / "cut", split="val")["samples"] == 12
    summary = train(copy, tmp_path / "new", method="ce")
    assert (summary["label_version"], summary["labels_used"]["reviewed"]) == (1, 9)
    with pytest.raises(FastnoisyError, match="label_version was 1 and is now 0"):
        train(copy, tmp_path / "new", method="ce", label_version=0)


def test_a_second_audit_reuses_the_features_and_keeps_an_edited_table(
    audited, copy, tmp_path, pretrained_model, monkeypatch
):
    out = shutil.copytree(audited / "audit", tmp_path / "audit")
    (out / "issues.csv").write_text("my notes")
    fastnoisy.relabel(copy, decide(tmp_path, *((PATHS[n], "relabel", TRUTH[n]) for n in range(0, 60, 10))))
    monkeypatch.delattr("fastnoisy.features.store._compute")
    summary = fastnoisy.audit(copy, out, model=pretrained_model)
    assert (summary["reviewed"], summary["flagged"]) == (6, 6)
    assert [path.read_text() for path in out.glob("issues-edited-*")] == ["my notes"]


def test_the_oracle_labels_change_no_score(audited, tmp_path, pretrained_model):
    other = with_column(audited / "data", tmp_path / "data", "oracle", lambda labels: [1] * len(labels))
    fastnoisy.audit(other, tmp_path / "audit", model=pretrained_model)
    assert rows_of(tmp_path / "audit/issues.csv") == rows_of(audited / "audit/issues.csv")


@pytest.mark.parametrize("size", [(600, 1), (3, 900)])
def test_a_sliver_of_an_image_gets_a_thumbnail(tmp_path, pretrained_model, size):
    files = {f"{label}/{n}.jpg": jpeg(label, n) for label in range(2) for n in range(6)}
    picture(0, size).save(write_files(tmp_path / "source", files) / "1/sliver.png")
    fastnoisy.shard(tmp_path / "source", tmp_path / "data")
    fastnoisy.audit(tmp_path / "data", tmp_path / "audit", model=pretrained_model)
    assert "1/sliver.png" in (tmp_path / "audit/report.html").read_text()
