"""The audit's speed from JPEG files to flagged labels, beside timm and cleanlab. It prints JSON.

    python -m benchmarks.audit CIFAR10N ROWS

For its accuracy on real images, see benchmarks.posterior, and for large sizes, benchmarks.large_audits.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import fastnoisy
from benchmarks import inference_peer as peer
from benchmarks.common import machine, write_subset
from benchmarks.posterior import Case, cleanlab, numbered, read_columns
from fastnoisy.distributed.devices import compute_dtype, keep_freed_memory
from fastnoisy.distributed.workers import usable_cores
from fastnoisy.shards.sources.listing import Columns

_SIDE = 112


def whole(table: Path, rows: int) -> dict[str, Any]:
    """Each side starts with no features. Ours also shards, checks the images and writes its pages."""
    columns = read_columns(table, rows)
    truth, given = (numbered(columns[name], columns["original"]) for name in ("original", "worst"))
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as place:
        scratch = Path(place)
        os.environ["FASTNOISY_CACHE"] = str(scratch / "cache")
        source = write_subset(table, Columns("worst"), rows, 0, scratch / "source")
        source.write_text("".join(source.read_text().splitlines(keepends=True)[: rows + 1]))  # without the test split
        started = time.perf_counter()
        fastnoisy.shard(source, scratch / "data")
        summary = fastnoisy.audit(scratch / "data", scratch / "audit", image_size=_SIDE)
        our_seconds = time.perf_counter() - started

    started = time.perf_counter()
    precision = "weights" if compute_dtype("auto", peer.DEVICE) == torch.bfloat16 else "fp32"
    job = peer.Job(summary["features"], _SIDE, 0, 1.0, precision, workers=usable_cores())
    paths = [str(table.parent / path) for path in columns["path"]]
    features = peer.run(job, peer.tuned_pass(peer.load(job), precision), paths).numpy()
    cleanlab(Case(features, truth, given))
    peer_seconds = time.perf_counter() - started
    return {"seconds": {"fastnoisy": our_seconds, "peer": peer_seconds}, "speedup": peer_seconds / our_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("rows", type=int)
    options = parser.parse_args()
    print(json.dumps({"machine": machine(), **whole(options.table, options.rows)}, indent=1))


if __name__ == "__main__":
    main()
