"""`train` on an index of up to 100 million synthetic rows, as far as its first batch. It is part of `benchmarks.scale`.

The shards are empty files, so each read of an image gives a made-up JPEG of the size that the index has for it.
"""

import io
import json
import os
import re
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import fastnoisy
from fastnoisy.distributed.world import World
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import FORMAT, FORMAT_VERSION, INDEX, INDEX_SCHEMA, MANIFEST, TEST, TRAIN, VAL, index_entry
from fastnoisy.storage.files import file_entry, write_json
from fastnoisy.training.trainer import Trainer

CLASSES = 1000
_SHARD = 1000
_ROW_GROUP = 1_000_000
_HELD_OUT = 2000
"""Rows of val, and of test. They come last."""
_VERIFIED_SHARE = 0.01
_SIDES = (256, 300, 400, 533)
_SAMPLING_SECONDS = 0.02


def write_index(folder: Path, rows: int, *, has_val: bool = True) -> None:
    """Encode the columns that `train` reads as `shard` does. Keys and fingerprints are constant, to save the disk."""
    folder.mkdir(parents=True)
    compact = ["split", "given", "verified", "oracle", "key", "fingerprint"]
    options = {"use_dictionary": compact, "column_encoding": {"id": "DELTA_BINARY_PACKED"}, "write_page_checksum": True}
    with pq.ParquetWriter(folder / INDEX, INDEX_SCHEMA, **options) as writer:
        for start in range(0, rows, _ROW_GROUP):
            writer.write_table(_rows(np.arange(start, min(start + _ROW_GROUP, rows)), rows, has_val))
    (empty := folder / "empty").touch()
    names = [f"train-{number:06d}.tar" for number in range(rows // _SHARD)]
    for name in names:
        (folder / name).touch()
    entry = file_entry("", empty)
    manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "classes": list(map(str, range(CLASSES)))}
    manifest |= {"settings": {}, "sizes": [rows], "index": index_entry(INDEX, folder / INDEX)}
    write_json(folder / MANIFEST, manifest | {"shards": [entry | {"name": name} for name in names]})


def _rows(ids: np.ndarray, rows: int, has_val: bool) -> pa.Table:
    rng = np.random.default_rng(ids[0])
    count = len(ids)
    split = np.select([ids >= rows - _HELD_OUT, has_val & (ids >= rows - 2 * _HELD_OUT)], [TEST, VAL], TRAIN)
    given = rng.integers(CLASSES, size=count, dtype=np.int32)
    digests = rng.integers(2**63, size=count)
    blocks = rng.integers(20, 160, size=count, dtype=np.int32)  # a tar's members start at multiples of 512 bytes
    fingerprint = INDEX_SCHEMA.field("fingerprint").type
    columns = {
        "key": pa.repeat(pa.scalar("", pa.large_string()), count),
        "id": ids,
        "shard": (ids // _SHARD).astype(np.int32),
        "offset": 512 * blocks.reshape(-1, _SHARD).cumsum(1).ravel(),
        "length": 512 * blocks - 1,
        "width": rng.choice(np.array(_SIDES, np.int32), count),
        "height": rng.choice(np.array(_SIDES, np.int32), count),
        "split": split.astype(np.int8),
        "given": given,
        "verified": pa.array(given, mask=(split == TRAIN) & (rng.random(count) >= _VERIFIED_SHARE)),
        "oracle": pa.nulls(count, pa.int32()),
        "digest": digests,
        "group": digests,
        "fingerprint": pa.repeat(pa.scalar(bytes(fingerprint.byte_width), fingerprint), count),
    }
    return pa.table(columns, INDEX_SCHEMA)


@cache
def _jpeg(width: int, height: int) -> np.ndarray:
    Image.new("RGB", (width, height)).save(file := io.BytesIO(), "JPEG")
    return np.frombuffer(bytearray(file.getvalue()), np.uint8)


def _status(name: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024


def _mapped() -> tuple[int, dict[str, int]]:
    """Return this process's share of the shared arrays' touched pages, and the size of each of their files."""
    touched = 0
    sizes = {}
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        heading = mapping.partition("\n")[0]
        if "/fastnoisy-arrays-" in heading:
            fields = {name: int(value) * 1024 for name, value in re.findall(r"(\w+): +(\d+) kB", mapping)}
            touched += fields["Pss"] - fields["Anonymous"]  # a page that was written to counts as private
            sizes[heading.split()[4]] = fields["Size"]
    return touched, sizes


class _FirstBatch(Exception):
    pass


def first_batch(data: str, run: str, options: dict[str, Any]) -> dict[str, Any] | None:
    """Call `train` and stop it once each rank has its first batch. Rank 0 returns the figures of all ranks together."""
    private_peak = 0
    results = []

    def sample() -> None:
        nonlocal private_peak
        while not results:
            private_peak = max(private_peak, _status("RssAnon"))
            time.sleep(_SAMPLING_SECONDS)

    def measure(world: World) -> dict[str, Any]:
        seconds = {"cpu_seconds": time.process_time() - started, "wall_seconds": time.perf_counter() - wall_started}
        world.collect(lambda: None)  # a page's share depends on how many ranks have touched it
        touched, files = _mapped()
        private = max(private_peak, _status("RssAnon"))
        return seconds | {"private_peak": private, "imports": imports, "mapped_pss": touched, "files": files}

    def step(trainer: Trainer, batches: Any, *_: float) -> None:
        next(batches)
        own = measure(trainer.world)
        results.extend(trainer.world.collect(lambda: own))
        raise _FirstBatch

    Trainer._step = step  # type: ignore[method-assign, assignment]
    Dataset.read = lambda self, sample: _jpeg(int(self.width[sample]), int(self.height[sample]))  # type: ignore[method-assign]
    train = fastnoisy.train
    imports = _status("RssAnon")
    threading.Thread(target=sample, daemon=True).start()
    started = time.process_time()
    wall_started = time.perf_counter()
    with suppress(_FirstBatch):
        train(data, run, model="small_cnn", pretrained=False, image_size=32, **options)
    if os.environ.get("RANK", "0") != "0":
        return None
    totals = {name: sum(rank[name] for rank in results) for name in ("private_peak", "imports", "mapped_pss")}
    files = {inode: size for rank in results for inode, size in rank["files"].items()}
    return {
        "cpu_seconds_by_rank": [round(rank["cpu_seconds"], 2) for rank in results],
        "wall_seconds": round(results[0]["wall_seconds"], 2),
        "private_peak_above_imports": totals["private_peak"] - totals["imports"],
        "mapped_pss": totals["mapped_pss"],
        "memory": totals["private_peak"] - totals["imports"] + totals["mapped_pss"],
        "mapped_files": sum(files.values()),
    }


if __name__ == "__main__":
    if figures := first_batch(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])):
        print(json.dumps(figures))
