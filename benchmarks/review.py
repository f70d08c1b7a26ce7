"""The review server's answers on synthetic findings, in milliseconds. It prints JSON.

    python -m benchmarks.review SCRATCH [--samples N] [--classes N] [--decided N]

The index names 64 stored photos over and over. 38% of the labels are flagged, as in Clothing1M. Requests go through
Flask's test client, and each figure is the slowest of five, in CPU time and on the clock.
"""

import argparse
import json
import resource
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import fastnoisy
from benchmarks.common import find_or_make_photos, machine
from fastnoisy.auditing.decision_log import DecisionLog, Entry
from fastnoisy.auditing.decisions import identity_of, image_ids
from fastnoisy.auditing.findings import KIND_BITS, KINDS, Findings
from fastnoisy.auditing.outputs import DECISIONS, FINDINGS, SKETCHES
from fastnoisy.auditing.server import create_app
from fastnoisy.auditing.session import Session
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, INDEX, MANIFEST
from fastnoisy.storage.files import file_entry, read_json, write_json

_VIEWS = {
    "first_page": {"queue": "sure", "state": "open"},
    "late_page": {"queue": "all", "cursor": 900_000},
    "matrix_cell": {"queue": "all", "given": "3", "suggested": "4"},
    "all_filters": {"state": "open", "kind": "wrong_label", "given": "3", "least": 0.7, "most": 0.9},
    "decided": {"queue": "decided"},
    "page_of_500": {"queue": "suspects", "state": "open", "size": 500},
}


def write_dataset(folder: Path, samples: int, classes: int) -> Dataset:
    source = folder.with_name("source")
    source.mkdir(parents=True)
    photos = find_or_make_photos(None, source)
    (source / "labels.csv").write_text("path,label\n" + "".join(f"{p.name},{n % 2}\n" for n, p in enumerate(photos)))
    fastnoisy.shard(source / "labels.csv", folder)
    stored = pq.read_table(folder / INDEX)
    ids = np.arange(samples)
    columns = dict(zip(stored.column_names, stored.take(ids % len(stored)).columns, strict=True))
    columns["id"] = ids
    columns["key"] = pa.array([f"images/{n % 100}/{n * 7919:012d}.jpg" for n in range(samples)])
    columns["given"] = np.random.default_rng(0).integers(classes, size=samples)
    pq.write_table(pa.table(columns, stored.schema), folder / INDEX)
    changes = {"classes": list(map(str, range(classes))), "index": file_entry(INDEX, folder / INDEX)}
    write_json(folder / MANIFEST, read_json(folder / MANIFEST) | changes)
    return Dataset(folder)


def write_findings(out: Path, dataset: Dataset) -> None:
    rng = np.random.default_rng(1)
    samples = len(dataset)
    given = dataset.labels.given
    error = rng.random(samples, np.float32)
    flagged = error > 0.62
    certainty = np.maximum(error, 1 - error)
    summary = dict.fromkeys(("verified", "reviewed", "label_version", "noise_rate", "noise_left", "suspects"), 0)
    summary |= {"samples": samples, "split": "train", "features": "synthetic", "alike_classes": []}
    summary["kinds"] = dict.fromkeys(KINDS, 0)
    about = {"classes": dataset.classes, "dataset": identity_of(dataset, samples), "summary": summary, "stamp": ""}
    out.mkdir()
    Findings(
        about=about,
        split=np.zeros(samples, np.int8),
        is_audited=np.ones(samples, bool),
        given=given,
        label=given,
        settled=np.zeros(samples, np.int8),
        suggested=((given + flagged * rng.integers(1, 4, samples)) % len(dataset.classes)).astype(np.int32),
        error=error,
        flagged=flagged,
        junk=np.zeros(samples, np.float32),
        certainty=certainty,
        review_value=1 - certainty,
        kinds=(flagged * KIND_BITS["wrong_label"]).astype(np.int16),
        group=np.where(np.arange(samples) < samples // 20, np.arange(samples) // 2, ABSENT),
    ).write(out / FINDINGS)
    np.save(out / SKETCHES, rng.integers(-20, 21, (samples, 128), np.int8))


def write_decisions(out: Path, dataset: Dataset, count: int) -> None:
    ids = np.random.default_rng(2).choice(len(dataset), count, replace=False)
    entries = [Entry(*names, "drop", "") for names in zip(dataset.keys(ids), image_ids(dataset, ids), strict=True)]
    with closing(DecisionLog(out / DECISIONS)) as log:
        for start in range(0, count, 500):
            log.add("earlier", entries[start : start + 500])


def timed(action: Callable[[], object], repeats: int = 5) -> dict[str, float]:
    cpu = []
    clock = []
    for _ in range(repeats):
        cpu_before = time.process_time()
        clock_before = time.perf_counter()
        action()
        cpu.append(time.process_time() - cpu_before)
        clock.append(time.perf_counter() - clock_before)
    return {"cpu": round(1000 * max(cpu), 1), "clock": round(1000 * max(clock), 1)}


def measure(scratch: Path) -> dict[str, Any]:
    started = time.process_time()
    session = Session(scratch / "data", scratch / "audit")
    client = create_app(session, "token").test_client()
    client.get("/?token=token")
    results: dict[str, Any] = {"start_cpu_seconds": round(time.process_time() - started, 2)}

    def call(name: str, **body: Any) -> Any:
        response = client.post(f"/api/{name}?token=token", json=body)
        assert response.status_code == 200, response.text
        return response.json

    def show(view: dict[str, Any]) -> None:
        """Make the two requests that the page makes."""
        call("status", ids=[item["id"] for item in call("list", **view)["items"]])

    for name, view in _VIEWS.items():
        results[name] = timed(lambda view=view: show(view))
    ids = [item["id"] for item in call("list", **_VIEWS["page_of_500"])["items"]]
    for count in (1, 500):
        step = [{"id": sample, "action": "junk"} for sample in ids[:count]]
        results[f"decide_and_undo_{count}"] = timed(lambda step=step: (call("decide", decisions=step), call("undo")))
    results["neighbours"] = timed(lambda: call("neighbours", id=ids[0]))
    results["60_thumbnails"] = timed(lambda: [client.get(f"/thumbnails/{n}?token=token") for n in ids[:60]])
    session.close()
    return results | {"peak_memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--decided", type=int, default=100_000, help="decisions that wait to be applied")
    options = parser.parse_args()
    if not (options.scratch / "audit" / DECISIONS).exists():
        dataset = write_dataset(options.scratch / "data", options.samples, options.classes)
        write_findings(options.scratch / "audit", dataset)
        write_decisions(options.scratch / "audit", dataset, options.decided)
    print(json.dumps({"machine": machine(), **measure(options.scratch)}, indent=1))


if __name__ == "__main__":
    main()
