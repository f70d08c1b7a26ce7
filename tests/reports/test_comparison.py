import shutil

import numpy as np
import pytest
from helpers import write_table
from life_cycle import add, photos, train
from run_jobs import stopped_after

import fastnoisy
from benchmarks import grid
from fastnoisy import FastnoisyError
from fastnoisy.cli import main
from fastnoisy.reports.comparison import _names
from fastnoisy.reports.confusion import confusion_view
from fastnoisy.reports.plots import template_plane

NAMES = ["<i>a</i>", "$b$", "c"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A grid of 3 x 2 runs, interrupted once."""
    folder = tmp_path_factory.mktemp("grid")
    source = write_table(
        folder / "source", [(n % 3, NAMES[n % 3], "", "test" if n < 12 else "train") for n in range(90)]
    )
    command = [str(source), str(folder), "--methods", "ce", "dat", "dat --dat.alpha 0", "--noise", "symmetric:0.3"]
    command += ["--seeds", "0", "1", "--subset", "60", "18", "--recipe", "demo", "--epochs", "4", "--batch-size", "16"]
    with stopped_after(2), pytest.raises(SystemExit):
        grid.main(command)
    with pytest.raises(FastnoisyError, match="has not finished"):
        fastnoisy.compare(folder / "symmetric-0.3/ce-0", out=folder / "page.html")
    grid.main(command)
    return folder / "symmetric-0.3"


def test_the_table_averages_over_seeds(folder, tmp_path):
    result = fastnoisy.compare(*sorted(folder.glob("*-[01]")), folder / "ce-0", out=tmp_path / "page.html")
    assert [(row["name"], len(row["runs"])) for row in result["rows"]] == [
        ("ce", 2),
        ("dat", 2),
        ("dat dat.alpha=0.0", 2),
    ]
    for row in result["rows"]:
        for checkpoint in ("best", "last"):
            scores = [fastnoisy.eval(run, checkpoint=checkpoint)["accuracy"] for run in row["runs"]]
            assert row[checkpoint] == pytest.approx({"mean": np.mean(scores), "deviation": np.std(scores, ddof=1)})
        assert row["memorised"]["mean"] < 0.5


def test_the_best_is_marked_among_runs_that_were_scored_on_the_same_samples(tmp_path, capsys):
    data = add(tmp_path, "a", photos(range(45)) + photos(range(100, 118), "test"))
    for seed in (0, 4):
        train(data, tmp_path / f"idle-{seed}", seed=seed, lr=0.0)
    train(data, tmp_path / "good", epochs=3)
    runs = [*sorted(tmp_path.glob("idle-*")), tmp_path / "good"]
    idle, good = fastnoisy.compare(*runs, out=tmp_path / "page.html")["rows"]
    scores = [fastnoisy.eval(run) for run in runs[:-1]]
    for key, name in (("best", "accuracy"), ("macro_f1", "macro_f1")):
        values = [score[name] for score in scores]
        assert len(set(values)) > 1
        assert idle[key] == pytest.approx({"mean": np.mean(values), "deviation": np.std(values, ddof=1)})
    assert (idle["is_best"], good["is_best"]) == (False, True)
    main(["compare", *map(str, runs[-2:]), "--out", str(tmp_path / "page.html")])
    assert "ce epochs=3 lr=0.1 (best)" in capsys.readouterr().out

    train(add(tmp_path / "other", "a", photos(range(45)) + photos(range(200, 218), "test")), tmp_path / "elsewhere")
    result = fastnoisy.compare(runs[0], tmp_path / "elsewhere", out=tmp_path / "page.html")
    assert (result["same_samples"], [row["is_best"] for row in result["rows"]]) == (False, [False, False])
    assert "none is marked" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("differences", "names"),
    [
        ([{"epochs": 10}, {"epochs": 3}], ["ce", "ce epochs=3"]),
        ([{"epochs": 2}, {"epochs": 3}], ["ce epochs=2", "ce epochs=3"]),
        ([{"epochs": 10}, {"epochs": 3}, {"epochs": 3, "method": "elr"}], ["ce epochs=10", "ce", "elr"]),
        ([{"fingerprint": "a"}, {"fingerprint": "b"}], ["ce #1", "ce #2"]),
    ],
)
def test_a_row_is_named_by_what_sets_it_apart(differences, names):
    assert _names([{"method": "ce", "model": "resnet18"} | each for each in differences]) == names


def test_an_earlier_page_is_known_by_its_contents(folder, tmp_path):
    page = shutil.copy(folder / "compare.html", tmp_path / "page.html")
    assert "dat.alpha" in page.read_text()
    fastnoisy.compare(folder / "ce-0", out=page)
    assert "dat.alpha" not in page.read_text()


def test_the_page_stands_alone_in_a_browser(folder, browser):
    browser.get((folder / "compare.html").as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
    assert len(browser.find_elements("css selector", "#results tr")) == 4
    assert all(name in browser.find_element("css selector", ".matrix").text for name in NAMES)
    assert "ce-0, ce-1" in browser.find_element("id", "results").text
    assert browser.find_element("css selector", ".legend").text.split("\n") == ["ce", "dat", "dat dat.alpha=0.0"]


def test_the_plane_holds_the_three_templates():
    templates = np.random.default_rng(0).normal(size=(3, 9))
    flat = templates @ template_plane(templates)
    assert np.linalg.norm(flat - np.roll(flat, 1, 0), axis=1) == pytest.approx(
        np.linalg.norm(templates - np.roll(templates, 1, 0), axis=1)
    )


def test_many_classes_are_cut_to_the_most_confused():
    view = confusion_view(np.array([[70, 70], [70, 99]]), np.array([3, 1]), [str(n) for n in range(100)])
    assert (view["classes"][-2:], view["shares"][-2][-2:], view["hidden"]) == (["70", "99"], [0.75, 0.25], 80)
