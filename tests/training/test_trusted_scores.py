"""No score counts a trained image, and each says which samples and labels it used."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from life_cycle import add, photo, photos, review, train
from run_jobs import stopped_after
from safetensors.torch import load_file, save_file

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.auditing.classes import classes
from fastnoisy.shards import versions
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import JUNK
from fastnoisy.training import checkpoints
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.scoring import Exam
from fastnoisy.training.trained import Trained

NOTHING = {"trained": 0, "unknown_class": 0, "unlabelled": 0, "junk": 0}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """60 training photos, of which 6 are held out, and 9 verified test photos. The run gets all of them right."""
    folder = tmp_path_factory.mktemp("trusted")
    data = add(folder, "a", photos(range(60)) + photos(range(100, 109), "test", verified=True))
    train(data, folder / "run", epochs=3)
    assert fastnoisy.eval(folder / "run")["correct"] == 9
    return folder


@pytest.fixture
def run(original, tmp_path):
    """A copy of that run, whose data set is a copy too."""
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    record = json.loads((tmp_path / "run/run.json").read_text())
    (tmp_path / "run/run.json").write_text(json.dumps(record | {"data": str(tmp_path / "data")}))
    return tmp_path / "run"


def scored_keys(run, split):
    exam = Exam(run)
    return set(exam.dataset.keys(exam.select(split).ids))


def trained_seeds(run):
    return sorted(int(key[2:-4]) for key in scored_keys(run, "train"))


def compared(run, **options):
    return fastnoisy.compare(run, out=run.parent / "compare.html", **options)["rows"][0]


@pytest.mark.parametrize("resaved", [False, True])
@pytest.mark.parametrize("how", ["appended", "sharded to the same path", "named"])
def test_trained_images_and_their_copies_are_left_out(run, tmp_path, how, resaved):
    samples = photos(trained_seeds(run)[:12], "test", verified=True, resaved=resaved)
    samples += photos(range(200, 205), "test", verified=True)
    if how == "sharded to the same path":
        shutil.rmtree(tmp_path / "data")
    data = add(tmp_path / "other" if how == "named" else tmp_path, "b", samples)
    options = {"data": data} if how == "named" else {}
    for score in (fastnoisy.eval(run, **options), compared(run, **options)):
        assert score["left_out"] == NOTHING | {"trained": 12}
        assert score["samples"] == 5 + (9 if how == "appended" else 0)


@pytest.mark.parametrize(("keep_leaks", "scored"), [(False, [2]), (True, [0, 1, 2])])
def test_another_photo_of_a_trained_product_is_left_out(tmp_path, keep_leaks, scored):
    def products(seeds, split):
        return [(*sample, f"product {seed % 100}") for seed, sample in zip(seeds, photos(seeds, split), strict=True)]

    options = {"columns": ["product"], "group_column": "product", "keep_leaks": keep_leaks}
    train(add(tmp_path, "a", products(range(12), "train") + products([50], "val"), **options), tmp_path / "run")
    add(tmp_path, "b", products([100, 101, 160], "test"), **options)
    assert scored_keys(tmp_path / "run", "test") == {f"b/{number}.jpg" for number in scored}


def test_a_run_that_starts_from_another_inherits_its_images(run, tmp_path):
    other = add(tmp_path / "other", "b", photos(range(300, 320)) + photos(trained_seeds(run)[:4], "test", resaved=True))
    train(other, tmp_path / "child", init=run)
    with pytest.raises(FastnoisyError, match="trained on all 4 images"):
        fastnoisy.eval(tmp_path / "child")


def test_a_score_with_nothing_left_is_refused(run, tmp_path):
    seeds = trained_seeds(run)[:6]
    shutil.rmtree(tmp_path / "data")
    add(tmp_path, "b", photos(seeds, "test", resaved=True))
    for command in (fastnoisy.eval, compared):
        with pytest.raises(FastnoisyError, match="trained on all 6 images of test"):
            command(run)


def test_leaks_that_were_kept_count_in_neither_val_nor_test(tmp_path):
    samples = photos(range(20)) + photos([0, 1, 30, 31, 32], "val", resaved=True) + photos([2, 40, 41], "test")
    summary = train(add(tmp_path, "a", samples, keep_leaks=True), tmp_path / "run")
    assert summary["val"]["samples"] == 3
    assert scored_keys(tmp_path / "run", "val") == {"a/22.jpg", "a/23.jpg", "a/24.jpg"}
    assert scored_keys(tmp_path / "run", "test") == {"a/26.jpg", "a/27.jpg"}


def test_the_training_accuracy_says_so_and_other_data_never_gives_it(run, tmp_path):
    own = fastnoisy.eval(run, split="train")
    assert (own["samples"], own["is_training_accuracy"]) == (54, True)
    named = fastnoisy.eval(run, split="train", data=tmp_path / "data")
    assert (named["samples"], named["is_training_accuracy"], named["left_out"]["trained"]) == (6, False, 54)


def test_a_lost_list_of_images_stops_the_score_until_train_writes_it_again(run, tmp_path):
    before = fastnoisy.eval(run)
    (run / "images.parquet").unlink()
    with pytest.raises(FastnoisyError, match=r"images\.parquet"):
        fastnoisy.eval(run)
    train(tmp_path / "data", run, epochs=3)
    assert fastnoisy.eval(run) == before


def test_the_held_out_val_outlasts_a_review_and_appends(run, tmp_path):
    held_out = scored_keys(run, "val")
    assert len(held_out) == 6
    review(tmp_path / "data", {f"a/{seed}.jpg": seed % 3 for seed in range(0, 60, 2)})
    add(tmp_path, "b", photos(range(300, 420)))
    assert scored_keys(run, "val") == held_out
    moved = min(held_out)
    add(tmp_path, "c", photos([int(moved[2:-4])], "test"))
    assert scored_keys(run, "val") == held_out - {moved}


def test_compare_uses_the_held_out_val_after_an_append(tmp_path):
    summary = train(add(tmp_path, "a", photos(range(40))), tmp_path / "run")
    add(tmp_path, "b", photos(range(40, 50)))
    row = compared(tmp_path / "run")
    assert (row["samples"], row["best"]["mean"]) == (4, summary["best_val_accuracy"])


def test_a_class_that_came_later_is_counted_and_not_scored(run, tmp_path):
    # The true label decides, whatever the given one is.
    labels = [("new", "new"), (1, "new"), ("new", 1)]
    samples = [(photo(200 + n, 1), given, true, "test") for n, (given, true) in enumerate(labels)]
    add(tmp_path, "b", [*samples, (photo(210), "new", "", "train")])
    score = fastnoisy.eval(run)
    assert (score["samples"], score["correct"], score["left_out"]) == (10, 10, NOTHING | {"unknown_class": 2})
    assert compared(run)["left_out"] == score["left_out"]


def test_a_class_matches_in_either_unicode_form(run, tmp_path):
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"classes": [unicodedata.normalize("NFD", "é"), "1", "2"]}))
    other = add(tmp_path / "other", "b", [(photo(201), "é", "", "test"), (photo(202), 1, "", "test")])
    score = fastnoisy.eval(run, data=other)
    assert (score["samples"], score["correct"], score["merged_classes"]) == (2, 2, {})


def test_unlabelled_and_junk_samples_are_in_no_score(run, tmp_path):
    data = add(tmp_path, "b", [(photo(200), "", "", "test"), (photo(201), "", "", "val"), *photos([202, 203])])
    dataset = Dataset(data)
    versions.add_version(dataset, np.array([dataset.keys().index("a/60.jpg")]), np.array([JUNK]), {})
    score = fastnoisy.eval(run)
    assert (score["samples"], score["correct"], score["left_out"]) == (8, 8, NOTHING | {"unlabelled": 1, "junk": 1})
    assert fastnoisy.eval(run, split="val")["samples"] == 6  # a val with no label is no val
    dataset = Dataset(data)
    evaluator = Trained.load(run).evaluator(dataset)
    assert evaluator.score(dataset.split("test"), dataset.labels, dataset.classes, 8)["samples"] == 8


def test_a_test_split_with_no_label_is_not_scored(tmp_path):
    train(add(tmp_path, "a", [*photos(range(20)), (photo(99), "", "", "test")]), tmp_path / "run")
    with pytest.raises(FastnoisyError, match="None of the 1 samples of test"):
        fastnoisy.eval(tmp_path / "run")
    assert fastnoisy.compare(tmp_path / "run", out=tmp_path / "page.html")["split"] == "val"


def test_an_earlier_run_is_scored_with_its_classes_merged(run, tmp_path):
    add(tmp_path, "b", [(photo(200, 0), 2, 2, "test")])
    assert fastnoisy.eval(run)["correct"] == 9
    dataset = Dataset(tmp_path / "data")
    probabilities = Trained.load(run).evaluator(dataset).logits(dataset.split("test"), 8).softmax(1)
    classes(tmp_path / "data", merge={"0": "2"})
    score = fastnoisy.eval(run)
    assert (score["samples"], score["correct"], score["merged_classes"]) == (10, 10, {"0": "2"})
    assert {name: row["samples"] for name, row in score["per_class"].items()} == {"1": 3, "2": 7}
    confidence = torch.maximum(probabilities[:, 1], 1 - probabilities[:, 1])
    assert score["coverage"][-1]["threshold"] == pytest.approx(confidence.min().item(), abs=1e-5)
    assert compared(run)["best"]["mean"] == 1
    fastnoisy.relabel(tmp_path / "data", undo=True)
    assert fastnoisy.eval(run)["correct"] == 9


def test_a_finished_run_refuses_new_labels_and_names_the_command(run, tmp_path):
    data = tmp_path / "data"
    review(data, {"a/0.jpg": 1})
    with pytest.raises(FastnoisyError, match=rf"finished on label version 0.*`fastnoisy train {data} NEW_RUN`"):
        train(data, run, epochs=3)
    score = fastnoisy.eval(run)
    assert (score["label_version"], score["trained_on_label_version"]) == (1, 0)
    assert train(data, tmp_path / "new")["label_version"] == 1
    fastnoisy.relabel(data, undo=True)
    assert train(data, run, epochs=3)["label_version"] == 0


def test_an_unfinished_run_says_that_it_keeps_its_labels(tmp_path, capsys):
    data = add(tmp_path, "a", photos(range(20)))
    with stopped_after(1):
        train(data, tmp_path / "run", epochs=2)
    review(data, {"a/0.jpg": 1})
    assert train(data, tmp_path / "run", epochs=2)["label_version"] == 0
    assert "goes on with label version 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("verified", "headline", "other"),
    [
        (1, (20, "best"), (1, "verified")),
        (9, (20, "best"), (9, "verified")),
        (10, (10, "verified"), (20, "best")),
        (0, (20, "given"), (None, None)),
        (20, (20, "verified"), (None, None)),
    ],
)
def test_a_headline_covers_its_split(tmp_path, verified, headline, other):
    val = photos(range(100, 100 + verified), "val", verified=True) + photos(range(100 + verified, 120), "val")
    summary = train(add(tmp_path, "a", photos(range(12)) + val), tmp_path / "run")
    score = fastnoisy.eval(tmp_path / "run", split="val")
    beside = score.get("other", {})
    assert (score["samples"], score["labels"]) == headline
    assert (beside.get("samples"), beside.get("labels")) == other
    assert (summary["val"]["labels"], summary["best_val_accuracy"]) == (score["labels"], score["accuracy"])


def test_a_thousand_verified_samples_are_a_headline_whatever_their_share(run, tmp_path, monkeypatch):
    add(tmp_path, "b", photos(range(200, 220), "test"))
    assert fastnoisy.eval(run)["samples"] == 29
    monkeypatch.setattr("fastnoisy.training.predictions._ENOUGH_VERIFIED", 9)
    assert fastnoisy.eval(run)["samples"] == 9


def test_reviewed_suspects_change_labels_but_not_which_samples_are_scored(run, tmp_path):
    other = add(tmp_path / "other", "b", [(photo(200 + n, 0), n % 2, "", "test") for n in range(10)])
    assert fastnoisy.eval(run, data=other)["correct"] == 5
    review(other, {f"b/{n}.jpg": 0 for n in (0, 1, 2, 3, 4, 5)})
    score = fastnoisy.eval(run, data=other)
    assert (score["samples"], score["correct"], score["labels"]) == (10, 8, "best")


def test_memorised_counts_the_wrong_labels_that_a_run_trained_on(tmp_path):
    """Photos 0 to 5 look like class 0, whatever their labels, so a model of a hundred weights says 0 for each."""
    samples = [(photo(500 + n, 0), label, "", "train") for n, label in enumerate([0, 0, 0, 1, 1, 1])]
    data = add(tmp_path, "a", samples + photos(range(60)) + photos(range(100, 109), "val"))
    review(data, {"a/0.jpg": 2, "a/3.jpg": 0})
    train(data, tmp_path / "run", epochs=4)
    assert compared(tmp_path / "run")["memorised"] is None  # both were corrected before it began
    review(data, {"a/1.jpg": 2, "a/2.jpg": 0, "a/4.jpg": 0, "a/5.jpg": 0})
    assert compared(tmp_path / "run")["memorised"]["mean"] == pytest.approx(1 / 3)
    add(tmp_path, "b", photos(range(200, 203)))
    assert compared(tmp_path / "run")["memorised"]["mean"] == pytest.approx(1 / 3)


def test_moved_data_is_named_with_a_flag(run, tmp_path):
    before = fastnoisy.eval(run), compared(run)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    for command in (fastnoisy.eval, compared):
        with pytest.raises(FastnoisyError, match="name its new place with --data"):
            command(run)
    assert (fastnoisy.eval(run, data=moved), compared(run, data=moved)) == before
    assert fastnoisy.eval(run, data=moved, split="val")["samples"] == 6


def test_weights_that_do_not_fit_name_their_keys(run):
    best = RunFolder(run).best
    position = json.dumps(vars(checkpoints.read(best)[1]))
    state = {name: tensor.clone() for name, tensor in load_file(best).items()}
    state["head.offset"] = state.pop("head.bias")
    state["head.weight"] = torch.zeros(5, 8)
    best.unlink()
    save_file(state, best, {"position": position})
    with pytest.raises(FastnoisyError) as error:
        fastnoisy.eval(run)
    assert (
        "1 missing: head.bias; 1 unexpected: head.offset; 1 of another shape: head.weight ([5, 8], not [3, 8])"
        in str(error.value)
    )
