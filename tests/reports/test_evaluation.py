"""`eval` from end to end, and both pages in a browser."""

import json
import re

import numpy as np
import pytest
from helpers import ROOT, contents, python, write_files
from life_cycle import add, photo, train
from sklearn.metrics import f1_score, top_k_accuracy_score

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.cli import main
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training.trained import Trained

NAMES = ['</td><img src=x onerror="document.title=1">', "W" * 90, "a long name with many words " * 3 + "end", *"defgh"]
SHOPS = ["<b>north</b>", "south", ""]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """8 classes, of which the run has learnt some. The last 6 of the 54 test samples are not verified."""
    folder = tmp_path_factory.mktemp("evaluation")
    samples = [(photo(n, n % 8), NAMES[n % 8], "", "train", "") for n in range(64)]
    for n in range(54):
        samples.append((photo(100 + n, n % 8), NAMES[n % 8], NAMES[n % 8] if n < 48 else "", "test", SHOPS[n % 3]))
    train(add(folder, "a", samples, columns=["shop"]), folder / "run", lr=0.02, epochs=2)
    return folder / "run"


@pytest.fixture(scope="module")
def result(run):
    return fastnoisy.eval(run, by="shop", wanted_precision=0.7, report=run.parent / "report.html")


@pytest.fixture(scope="module")
def predicted(run):
    """The rows of `predict` for the verified test images, with their truth."""
    rows = fastnoisy.predict(run, [run.parent / f"a/{64 + n}.jpg" for n in range(48)])
    return [row | {"truth": NAMES[n % 8], "shop": SHOPS[n % 3], "key": f"a/{64 + n}.jpg"} for n, row in enumerate(rows)]


def right_share(rows):
    return np.mean([row["label"] == row["truth"] for row in rows])


def macro_f1(rows):
    return f1_score([row["truth"] for row in rows], [row["label"] for row in rows], average="macro")


def test_the_figures_are_those_of_predicts_rows(result, predicted):
    assert 0.2 < result["accuracy"] == right_share(predicted) < 0.9
    assert result["macro_f1"] == pytest.approx(macro_f1(predicted))
    for shop in SHOPS:
        rows = [row for row in predicted if row["shop"] == shop]
        score = result["slices"]["shop"][shop]
        assert (score["samples"], score["accuracy"], score["macro_f1"]) == pytest.approx(
            (16, right_share(rows), macro_f1(rows))
        )
    threshold = result["thresholds"]["measured"]
    kept = [row for row in predicted if row["probability"] >= threshold["threshold"] - 1e-6]
    assert (len(kept), right_share(kept)) == (threshold["samples"], threshold["accuracy"])
    wrong = sorted((row for row in predicted if row["label"] != row["truth"]), key=lambda row: -row["probability"])
    assert [(row["path"], row["label"], row["predicted"]) for row in result["worst_mistakes"]] == [
        (row["key"], row["truth"], row["label"]) for row in wrong
    ]


def test_top_five_is_scikit_learns(run, result):
    dataset = Dataset(run.parent / "data")
    ids = np.intersect1d(dataset.split("test"), dataset.labels.with_verified())
    logits = Trained.load(run).evaluator(dataset).logits(ids, 8).numpy()
    assert (
        result["accuracy"] < result["top5_accuracy"] == top_k_accuracy_score(dataset.labels.verified[ids], logits, k=5)
    )


def test_the_command_prints_text_or_the_same_json(run, result, capsys):
    flags = ["eval", str(run), "--by", "shop", "--wanted-precision", "0.7", "--report", result["report"]]
    main([*flags, "--json"])
    assert json.loads(capsys.readouterr().out) == result
    main(flags)
    text = capsys.readouterr().out
    assert re.search(r"<b>north</b> +16 ", text)
    assert f"F1 {result['macro_f1']:.1%}" in text
    assert (
        f"For 70% precision on these samples, accept a probability of {result['thresholds']['measured']['threshold']}"
        in text
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": ["shop", "shops"]}, "Did you mean 'shop'"),
        ({"wanted_precision": 95}, "such as 0.95"),
        ({"report": "mine.html"}, "was not written by `fastnoisy eval`"),
        ({"report": "compared.html"}, "was not written by `fastnoisy eval`"),
        ({"report": "scores.json"}, r"does not write \.json"),
    ],
)
def test_mistakes_are_named_before_the_pass(run, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(write_files(tmp_path, {"mine.html": "<!doctype html>\n<title>Evaluation of a run</title>"}))
    if options.get("report") == "compared.html":
        fastnoisy.compare(run, out="compared.html")
    before = contents(tmp_path)
    monkeypatch.delattr(Trained, "evaluator")
    with pytest.raises(FastnoisyError, match=message):
        fastnoisy.eval(run, **options)
    assert contents(tmp_path) == before


def test_two_ranks_agree_with_one_and_write_one_page(run, result, tmp_path):
    script = f"""
import json, os, sys
sys.path.append({str(ROOT / "tests/support")!r})
import fastnoisy, micro_model
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training.trained import Trained
result = fastnoisy.eval({str(run)!r}, by="shop", report="report.html")
dataset = Dataset({str(run.parent / "data")!r})
evaluator = Trained.load({str(run)!r}).evaluator(dataset)
score = evaluator.score(dataset.split("test")[:49], dataset.labels, dataset.classes, 8, fit_temperature=True)
json.dump(result | {{"temperature": score["temperature"]}}, open(os.environ["RANK"] + ".json", "w"))
"""
    python(write_files(tmp_path, {"job.py": script}) / "job.py", ranks=2, cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert first["per_class"] == result["per_class"]
    assert first["calibration_error"] == pytest.approx(result["calibration_error"], abs=1e-5)
    dataset = Dataset(run.parent / "data")
    evaluator = Trained.load(run).evaluator(dataset)
    alone = evaluator.score(dataset.split("test")[:49], dataset.labels, dataset.classes, 8, fit_temperature=True)
    assert first["temperature"] == pytest.approx(alone["temperature"]) != 1
    assert "Worst mistakes" in (tmp_path / "report.html").read_text()


def test_the_report_stands_alone_and_names_stay_text(result, browser):
    browser.get(f"file://{result['report']}")
    assert (browser.title, browser.get_log("browser")) == ("Evaluation of a run", [])
    loaded = browser.execute_script("return [...document.images].map(image => image.naturalWidth > 0)")
    assert loaded == [True] * (2 + result["samples"] - result["correct"])
    assert NAMES[0] in browser.find_element("id", "classes").text
    assert SHOPS[0] in browser.find_element("css selector", ".slices").text


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Both pages for 1,000 classes with long names."""
    folder = tmp_path_factory.mktemp("crowded")
    names = [f"{n} {NAMES[1 + n % 2]}" for n in range(1000)]
    images = [photo(seed) for seed in range(16)]
    samples = [(images[n % 8], names[n], "", "train", "") for n in range(1000)]
    samples += [(images[8 + n % 8], names[n], "", "test", names[n]) for n in range(1000)]
    data = add(folder, "a", samples, columns=["shop"])
    runs = [folder / f"{'R' * 60}-{method}" for method in ("ce", "bootstrap")]
    for each in runs:
        train(data, each, method=each.name.partition("-")[2], batch_size=256)
    fastnoisy.eval(runs[0], by="shop", report=folder / "eval.html")
    fastnoisy.compare(*runs, out=folder / "compare.html")
    return folder


MEASURE = """
for (const details of document.querySelectorAll("details")) details.open = true;
const widths = selector => [...document.querySelectorAll(selector)].map(node => node.getBoundingClientRect().width);
return {
  page: document.documentElement.scrollWidth,
  window: document.documentElement.clientWidth,
  spilling: [...document.querySelectorAll(".figures :is(td, th)")].filter(c => c.scrollWidth > c.clientWidth).length,
  name: Math.min(...widths(".figures td:first-child")),
  plot: Math.min(...widths(".plots img")),
};
"""


@pytest.mark.parametrize("page", ["eval.html", "compare.html"])
def test_the_pages_fit_any_screen(crowded, browser, page):
    browser.get((crowded / page).as_uri())
    try:
        for width in (390, 768, 910, 1280):
            screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
            found = browser.execute_script(MEASURE)
            assert found["page"] == found["window"] <= width
            assert found["spilling"] == 0
            assert found["name"] >= 120
            assert found["plot"] >= 330
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
