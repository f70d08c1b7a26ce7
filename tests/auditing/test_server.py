"""The review server, through its requests."""

import io
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager
from functools import partial

import pytest
from helpers import ROOT, contents, write_files
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from reviewing import NAMES, PATHS, SUSPECTS, TRAIN, TRUTH, UNLABELLED, decisions_in, given_label

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.auditing.decision_log import DecisionLog, Entry
from fastnoisy.auditing.review import open_server
from fastnoisy.auditing.server import create_app
from fastnoisy.auditing.session import Session
from fastnoisy.storage.locks import exclusive


class Reviewer:
    """A browser of its own."""

    def __init__(self, app):
        self.client = app.test_client()
        self.client.get("/?token=secret")

    def post(self, name, **body):
        return self.client.post(f"/api/{name}?token=secret", json=body)

    def call(self, name, **body):
        response = self.post(name, **body)
        assert response.status_code == 200, response.text
        return response.json

    def items(self, **view):
        return self.call("list", **{"size": 500} | view)["items"]

    def decide(self, items, action, label=""):
        changes = [
            {"id": item["id"], "action": action, "label": label, "seen": (item["decision"] or {}).get("time", 0)}
            for item in items
        ]
        return self.call("decide", decisions=changes)["conflicts"]

    def decided(self):
        return {item["path"]: item["decision"]["action"] for item in self.items(queue="decided")}

    def apply(self):
        self.call("apply")
        while (status := self.call("status", ids=[]))["is_applying"]:
            time.sleep(0.05)
        return status


@contextmanager
def app_of(folder):
    with closing(Session(folder / "data", folder / "audit")) as session:
        yield create_app(session, "secret")


@pytest.fixture
def app(workplace):
    with app_of(workplace) as app:
        yield app


def paths_of(items):
    return [item["path"] for item in items]


def test_a_request_needs_the_token_and_our_host_and_origin(app):
    client = app.test_client()
    for address in ("/", "/thumbnails/0", "/images/0", "/?token=", "/?token=secre", "/?token=é"):
        assert client.get(address).status_code == 403
    assert client.post("/api/apply", json={}).status_code == 403
    refused = [{"Host": "other.invalid"}, {"Host": "localhost.other.invalid"}, {"Host": "localhost:80@other.invalid"}]
    refused += [{"Origin": origin} for origin in ("null", "http://other.invalid", "http://localhost:1")]
    for headers in refused:
        assert client.post("/api/undo?token=secret", headers=headers).status_code == 403
    tunnel = {"Host": "127.0.0.1:9000", "Origin": "http://127.0.0.1:9000"}
    assert client.post("/api/undo?token=secret", headers=tunnel).status_code == 200


def test_only_the_data_sets_images_are_served(app):
    client = app.test_client()
    assert Image.open(io.BytesIO(client.get("/images/0?token=secret").data)).size == (48, 48)
    for address in (f"/images/{len(PATHS)}", "/images/-1", "/images/../manifest.json", "/issues.csv", "/static/x"):
        assert client.get(f"{address}?token=secret").status_code == 404


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("list", {"size": 10**6}),
        ("list", {"queue": "other"}),
        ("list", {"kind": "other"}),
        ("status", {"ids": [-1]}),
        ("neighbours", {"id": 10**30}),
        ("decide", {"decisions": [{"id": 0, "action": "drop"}, {"id": 1, "action": "burn"}]}),
        ("decide", {"decisions": [{"id": 0, "action": "drop"}, {"id": 1, "action": "relabel", "label": "hat"}]}),
        ("decide", {"decisions": [{"id": 0, "action": "new_class", "label": " "}]}),
        ("decide", {"decisions": [{"id": 0, "action": "new_class", "label": NAMES[2].upper()}]}),
    ],
)
def test_a_faulty_request_changes_nothing(app, name, body):
    reviewer = Reviewer(app)
    assert reviewer.post(name, **body).status_code == 400
    assert reviewer.decided() == {}


def test_filters_and_pages(app):
    reviewer = Reviewer(app)
    assert set(paths_of(reviewer.items())) >= set(PATHS[:TRAIN])
    assert set(paths_of(reviewer.items(kind="unlabelled"))) == UNLABELLED
    assert set(paths_of(reviewer.items(least=0.5, state="open"))) == SUSPECTS
    cell = reviewer.items(given=NAMES[1], suggested=NAMES[0], state="open")
    assert set(paths_of(cell)) == {path for path in SUSPECTS if TRUTH[path] == NAMES[0]}
    seen = []
    page = {"next": 0}
    while page["next"] is not None:  # deciding takes a page out of the filter, and the next one must not skip any
        page = reviewer.call("list", queue="suspects", state="open", size=10, cursor=page["next"])
        reviewer.decide(page["items"], "drop")
        seen += paths_of(page["items"])
    assert sorted(seen) == sorted(SUSPECTS)
    assert reviewer.call("status", ids=[])["noise_left"] < 0.01


def test_neighbours_are_of_the_true_class(app):
    reviewer = Reviewer(app)
    item = reviewer.items(queue="sure")[0]
    neighbours = paths_of(reviewer.call("neighbours", id=item["id"])["items"])
    assert [TRUTH[path] for path in neighbours] == [TRUTH[item["path"]]] * 8
    assert item["path"] not in neighbours


def test_two_people_overwrite_and_undo_nothing_of_each_others(app, workplace):
    with app_of(workplace) as second_server:
        ann = Reviewer(app)
        bob = Reviewer(second_server)
        items = ann.items(queue="suspects")[:4]
        assert ann.decide(items[:3], "drop") == 0
        assert bob.decide(items[2:], "junk") == 1
        assert ann.call("undo")["paths"] == sorted(paths_of(items[:3]))
        assert ann.call("undo")["paths"] == []
        assert ann.decided() == bob.decided() == {items[3]["path"]: "junk"}


def test_apply_writes_a_version_and_refits(app, workplace):
    reviewer = Reviewer(app)
    first, second, *rest = reviewer.items(queue="suspects")[:12]
    unlabelled = reviewer.items(kind="unlabelled")[0]
    reviewer.decide([first], "new_class", " a  hat ")
    reviewer.decide([second], "junk")
    for item in [*rest, unlabelled]:
        reviewer.decide([item], "relabel", item["suggested"])
    before = reviewer.call("status", ids=[])
    with exclusive(workplace / "data"):
        assert "Another job" in reviewer.post("apply").text
    after = reviewer.apply()
    expected = {item["path"]: TRUTH[item["path"]] for item in [*rest, unlabelled]}
    assert decisions_in(workplace / "data") == expected | {first["path"]: "a hat", second["path"]: "junk"}
    assert (before["new_classes"], after["warning"], after["can_undo"]) == (["a hat"], "", False)
    assert (before["reviewed"], after["reviewed"], after["counts"]["decided"]) == (13, 13, 0)
    assert after["noise_left"] == pytest.approx((len(SUSPECTS) - 12) / 237, abs=0.02)
    assert after["audit"] != before["audit"]


def test_a_version_that_is_undone_is_not_applied_again(workplace, monkeypatch):
    with app_of(workplace) as app:
        reviewer = Reviewer(app)
        reviewer.decide(reviewer.items()[:2], "drop")
        with monkeypatch.context() as patch:  # as if killed between the label version and SQLite
            patch.setattr(DecisionLog, "mark_applied", lambda *_: None)
            reviewer.apply()
    fastnoisy.relabel(workplace / "data", undo=True)
    with app_of(workplace) as app:
        reviewer = Reviewer(app)
        assert (reviewer.decided(), reviewer.apply()["reviewed"], decisions_in(workplace / "data")) == ({}, 0, {})


def test_a_label_version_from_elsewhere_is_noticed_and_wins_over_older_decisions(app, workplace):
    reviewer = Reviewer(app)
    first, second = reviewer.items(queue="suspects")[:2]
    reviewer.decide([first, second], "junk")
    write_files(workplace, {"later.jsonl": json.dumps({"path": first["path"], "action": "drop"})})
    fastnoisy.relabel(workplace / "data", workplace / "later.jsonl")
    assert "version 1" in Reviewer(app).call("status", ids=[])["warning"]
    status = reviewer.apply()
    assert ("1 were left out" in status["outcome"], status["warning"]) == (True, "")
    assert decisions_in(workplace / "data") == {first["path"]: "dropped", second["path"]: "junk"}


def test_a_failed_refit_is_reported_and_keeps_the_version(app, workplace, monkeypatch):
    def fail(*_, **__):
        raise FastnoisyError("The features are gone.")

    monkeypatch.setattr("fastnoisy.auditing.audit.audit", fail)
    reviewer = Reviewer(app)
    item = reviewer.items(queue="suspects")[0]
    reviewer.decide([item], "accept", item["given"])
    assert "The features are gone." in reviewer.apply()["warning"]
    assert decisions_in(workplace / "data") == {item["path"]: given_label(item["path"])}


def test_a_killed_server_loses_nothing(workplace):
    command = [sys.executable, "-m", "fastnoisy", "review", workplace / "data", workplace / "audit"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for sample, stop in enumerate([signal.SIGKILL, signal.SIGINT]):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job in the background would ignore it
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, preexec_fn=listen) as server:
            try:
                address = server.stdout.readline().split()[-1]
                assert address.startswith("http://127.0.0.1:")
                body = json.dumps({"decisions": [{"id": sample, "action": "drop"}]}).encode()
                headers = {"Content-Type": "application/json"}
                direct.open(urllib.request.Request(address.replace("/?", "/api/decide?"), body, headers)).close()
                server.send_signal(stop)
                printed = server.communicate(timeout=60)[0]
            finally:
                server.kill()
    assert (server.returncode, "2 decisions wait" in printed) == (0, True)


def test_a_review_refuses_what_is_not_its_own(workplace, data):
    with pytest.raises(FastnoisyError, match="another data set"):
        Session(data, workplace / "audit")
    with pytest.raises(FastnoisyError, match="fastnoisy audit"):
        Session(workplace / "data", workplace / "nothing")
    places = workplace / "data", workplace / "audit"
    with open_server(*places) as (server, _, _), pytest.raises(FastnoisyError, match="another --port"):
        fastnoisy.review(*places, port=int(server.effective_port))
    database = workplace / "audit/review.sqlite"
    database.unlink()
    with closing(sqlite3.connect(database)) as mine:
        mine.execute("CREATE TABLE notes (text)")
    for content in (database.read_bytes(), b"my notes, which are no database"):
        before = contents(write_files(database.parent, {database.name: content}))
        with pytest.raises(FastnoisyError, match="Move it away"):
            Session(workplace / "data", workplace / "audit")
        assert contents(database.parent) == before


_STEP = st.dictionaries(st.sampled_from("xyz"), st.sampled_from(["drop", "junk", ""]), min_size=1)


@given(st.lists(st.tuples(st.sampled_from(["ann", "bob"]), st.none() | _STEP), max_size=8))
def test_the_log_holds_the_steps_that_were_not_undone(tmp_path_factory, events):
    steps = []
    with closing(DecisionLog(tmp_path_factory.mktemp("log") / "review.sqlite")) as log:
        for reviewer, step in events:
            if step:
                log.add(reviewer, [Entry(path, "", action, "") for path, action in step.items()])
                steps.append((reviewer, step))
                continue
            log.undo(reviewer)
            if own := [place for place, (who, _) in enumerate(steps) if who == reviewer]:
                del steps[own[-1]]
        last = {path: action for _, step in steps for path, action in step.items()}
        assert {entry.path: entry.action for entry in log.pending()} == {p: a for p, a in last.items() if a}
