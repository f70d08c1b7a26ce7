"""The audit's page in a real browser, both as report.html and from the review server."""

import json
import re

import numpy as np
import pytest
import reviewing
from helpers import write_files
from reviewing import NAMES, PATHS, SUSPECTS, TRUTH, UNLABELLED, WRONG, given_label, rows_of
from scipy.stats import binomtest

import fastnoisy
from fastnoisy.shards.dataset import Dataset

pytest.importorskip("selenium")

from browsing import Page
from selenium.webdriver import ActionChains, Keys


@pytest.fixture(params=["report", "server"])
def page(request, browser, workplace, troubled):
    browser.get_log("browser")
    page = Page(browser, workplace, request.param == "server", troubled / "features.npz")
    page.open()
    yield page
    assert browser.title == "Label audit"
    errors = browser.get_log("browser")
    page.script("localStorage.clear()")
    page.stop()
    assert errors == []


def test_a_review_by_keyboard(page):
    paths = list(page.cards())
    assert all(name in page.text("#cards") for name in NAMES)
    page.press("r", "a", "r", "u", "d", "j", Keys.ARROW_RIGHT, "l", "t-sh", Keys.ENTER)
    page.reload()
    assert page.text("#progress") == "5 decided"
    if not page.is_served:
        assert not [cell for row in rows_of(page.save()) for cell in row.values() if cell[:1] in ("=", "@")]
    assert page.apply() == {
        paths[0]: TRUTH[paths[0]],
        paths[1]: given_label(paths[1]),
        paths[2]: "dropped",
        paths[3]: "junk",
        paths[5]: NAMES[2],
    }


def test_decisions_outlast_a_new_label_version_an_append_and_a_new_audit(page):
    page.press("r", "r", "r")
    applied = page.apply()
    page.open()
    page.script("document.querySelectorAll('#cards .card')[40].scrollIntoView({block: 'center'})")
    page.browser.find_elements("css selector", "#cards .card")[40].click()
    page.press("d", "j")
    later = page.decided().keys() - applied.keys()

    extra = write_files(page.folder / "extra", {"new.png": reviewing.tiles(999)})
    write_files(extra, {"labels.jsonl": json.dumps({"path": "new.png", "label": NAMES[0]})})
    fastnoisy.shard(extra / "labels.jsonl", page.folder / "data", append=True, workers=1)
    features = reviewing.features()
    np.savez(
        page.folder / "more.npz", features=np.vstack([features, features[:6:3].mean(0)]), paths=[*PATHS, "new.png"]
    )
    with pytest.MonkeyPatch.context() as patch:  # so that report.html no longer holds the later ones
        patch.setattr("fastnoisy.auditing.report.RANDOM_SAMPLES", 1)
        page.audit_again(features=page.folder / "more.npz", suspects=1)

    page.open("decided")
    assert (len(applied), len(later), page.decided().keys()) == (3, 2, later)
    assert page.apply().keys() == applied.keys() | later


def test_two_tabs_keep_each_others_decisions(page):
    browser = page.browser
    paths = list(page.cards())
    first = browser.current_window_handle
    browser.switch_to.new_window("tab")
    second = browser.current_window_handle
    page.open()
    browser.switch_to.window(first)
    page.press("d")
    browser.switch_to.window(second)
    page.press(Keys.ARROW_RIGHT, "j")
    browser.close()
    browser.switch_to.window(first)
    page.press(Keys.ARROW_RIGHT, "a")
    assert page.decided() == dict(zip(paths, ["drop", "junk", "accept"], strict=False))


def test_nothing_is_decided_out_of_sight_or_twice(page):
    paths = list(page.cards())
    for attempt in (lambda: page.press("d"), lambda: page.click("#tools [data-command=drop]")):
        page.script("document.getElementById('pager').scrollIntoView()")
        attempt()
        assert page.decided() == {}
    ActionChains(page.browser).double_click(page.find("#tools [data-command=drop]")).perform()
    page.press(Keys.SPACE, Keys.ENTER)
    assert page.decided() == {paths[0]: "drop"}

    page.script("scrollTo(0, 0)")
    page.click("[data-kind=conflicting_duplicate]")
    page.click("#cards .card[data-place='1']")
    page.press("d")
    assert list(page.cards().values()) == ["", "drop"]
    assert page.text("#progress") == "2 decided"


def test_a_decision_can_be_withdrawn_and_undone_after_a_reload(page):
    paths = list(page.cards())
    page.press("d", "d", "d", Keys.ARROW_LEFT, "w")
    assert page.decided().keys() == set(paths[:2])
    page.reload()
    page.press("u")
    assert page.text("#progress") == "3 decided"
    page.press("u", "u")
    assert page.apply() == {paths[0]: "dropped"}

    fastnoisy.relabel(page.folder / "data", undo=True)
    page.audit_again()
    page.open()
    page.press(Keys.ARROW_RIGHT, "j")
    assert page.apply() == {paths[1]: "junk"}


def test_the_mouse_alone_labels_an_image_and_adds_a_class(page):
    page.script("scrollTo(0, 0)")
    page.click("[data-kind=unlabelled]")
    paths = list(page.cards())
    assert set(paths) == UNLABELLED
    page.click("#tools [data-command=keep]")
    assert page.decided() == {}
    page.click("#tools [data-command=other]")
    page.click(".choices button:nth-child(2)")
    page.click("#tools [data-command=other]")
    page.press("<i>hat", Keys.ENTER)
    assert len(page.decided()) == 1
    page.click(".choices button")
    page.click("#tools [data-command=suggestion]")
    second_class = Dataset(page.folder / "data").classes[1]
    assert page.apply() == {paths[0]: second_class, paths[1]: "<i>hat", paths[2]: TRUTH[paths[2]]}


def test_the_headline_counts_the_list_and_clean_data_has_no_suspects(page):
    assert page.text("#suspects") == str(len(page.cards())) == str(len(SUSPECTS))
    first = next(iter(page.cards()))
    page.press("a")
    assert page.text("#cards .verdict") == f"Kept as {given_label(first)}"
    page.press("u", "e", "r")
    assert page.text("#suspects") == "0"
    assert page.apply() == {path: TRUTH[path] for path in SUSPECTS}
    page.audit_again()
    page.open()
    assert (page.text("#suspects"), page.text("#reviewed"), page.cards()) == ("0", str(len(SUSPECTS)), {})
    page.click("#queues [data-queue=random]")
    assert "0.0% likely wrong" not in page.text("#cards")


def test_groups_cells_and_the_enlarged_photo(page):
    page.click("#queues [data-queue=sure]")
    page.click(".group button")
    page.click("#cards .card")  # an exception
    page.press("r")
    assert len({given_label(path) for path in page.decided()}) == 1
    assert len(page.decided()) >= 10
    assert not next(iter(page.cards().values()))
    page.press("u")
    assert page.decided() == {}

    page.script("scrollTo(0, 0)")
    page.script(
        "[...document.querySelectorAll('.matrix button')]"
        ".find(({dataset}) => dataset.suggested === arguments[0] && dataset.given === arguments[1]).click()",
        *NAMES[:2],
    )
    page.wait()
    assert page.cards().keys() == {path for path in PATHS[:240] if path in WRONG and TRUTH[path] == NAMES[0]}

    page.open()
    first = next(iter(page.cards()))
    page.click("#cards .zoom")
    assert page.find("#enlarged .card").get_attribute("data-path") == first
    assert TRUTH[page.find("#neighbours .card").get_attribute("data-path")] == TRUTH[first]
    page.press("j", Keys.ESCAPE)
    page.click("#queues [data-queue=duplicates]")
    page.click("[data-command=keepFirst]")
    assert page.apply() == {first: "junk", reviewing.SIMILAR_TO_TEST[0]: "dropped"}


def test_the_random_sample_gives_an_interval(page):
    page.open("random")
    assert "appears after" in page.text("#estimate")
    page.press("e", "r")
    wrong, trials, _, _, low, high = map(float, re.findall(r"\d+(?:\.\d)?", page.text("#estimate")))
    assert 60 <= trials <= 63  # the verified ones among them count too
    assert 0 <= wrong - len(WRONG & page.cards().keys()) <= 2
    interval = binomtest(int(wrong), int(trials)).proportion_ci(method="wilson")
    assert (low, high) == pytest.approx([100 * end for end in interval], abs=0.06)


def test_a_phone_does_not_scroll_sideways(page):
    metrics = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    try:
        assert page.script("return document.documentElement.scrollWidth") <= 390
        assert page.find("#tools").size["height"] < 200
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
