"""The time and the memory that `fastnoisy shard` needs for its list of samples, on synthetic rows. It prints JSON.

    python -m benchmarks.listing [--rows N...] [--only KIND...] [--whole [--val-fraction F]]

`plan` is the real command until it would read its first image. With --whole it goes on to the end: each shard's packing
is replaced by a receipt of random fingerprints, of which 5% are exact copies and 5% near ones, and all else is real.
Each run is a process of its own, on one core. The seconds are CPU time without imports, and the peak is resident memory
with them, mapped pages included.

A source of millions of files is made of links: its 1,000 class folders are one folder. The images are empty.
"""

import argparse
import io
import json
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

CLASSES = 1000
_SHARD_ROWS = 10_000
"""In one of img2dataset's files, tars or folders, by its default."""
_COPY_EVERY = 20


def image_names(rows: int) -> list[str]:
    """Return the names in each class's folder. With the folder, a path has 41 bytes."""
    return [f"{number * 0x9E3779B97F4A7C15 % 2**80:020x}.jpg" for number in range(rows // CLASSES)]


def class_name(number: int) -> str:
    return f"n{number:08d}"


def write_images(folder: Path, rows: int) -> None:
    shared = folder / ".shared"
    shared.mkdir(parents=True)
    for name in image_names(rows):
        (shared / name).touch()
    for number in range(CLASSES):
        (folder / class_name(number)).symlink_to(shared)


def shuffled_rows(rows: int) -> Iterator[pa.Table]:
    """Yield a scraper's table of those images, in random order."""
    names = pa.array(image_names(rows))
    classes = pa.array(map(class_name, range(CLASSES)))
    for numbers in np.array_split(np.random.default_rng(0).permutation(rows), rows // _SHARD_ROWS):
        name, label = names.take(numbers // CLASSES), classes.take(numbers % CLASSES)
        yield pa.table(
            {
                "path": pc.binary_join_element_wise("images", label, name, "/"),
                "label": label,
                "url": pc.binary_join_element_wise("https://images.example.org/uploads/originals", label, name, "/"),
                "number": numbers % CLASSES,
            }
        )


def write_table(folder: Path, rows: int, name: str, writer: Any) -> Path:
    write_images(folder / "images", rows)
    schema = next(shuffled_rows(rows)).drop_columns("number").schema
    with writer(folder / name, schema) as file:
        for table in shuffled_rows(rows):
            file.write_table(table.drop_columns("number"))
    return folder / name


def write_folders(folder: Path, rows: int) -> Path:
    write_images(folder / "images", rows)
    return folder / "images"


def write_lists(folder: Path, rows: int) -> Path:
    """This is WebVision's layout."""
    write_images(folder / "images", rows)
    (folder / "info").mkdir()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ", quoting_style="none")
    with (folder / "info/train_filelist_all.txt").open("wb") as file:
        for table in shuffled_rows(rows):
            pyarrow.csv.write_csv(table.select(["path", "number"]), file, options)
    return folder


def write_img2dataset_parquet(folder: Path, rows: int) -> Path:
    for number, table in enumerate(shuffled_rows(rows)):
        table = table.select(["label", "url"]).append_column("jpg", pa.repeat(b"x", len(table)))
        pq.write_table(table, folder / f"{number:05d}.parquet")
    return folder


def img2dataset_members() -> Iterator[tuple[str, bytes]]:
    for number, row in enumerate(next(shuffled_rows(_SHARD_ROWS)).select(["label", "url"]).to_pylist()):
        yield f"{number:09d}.jpg", b""
        yield f"{number:09d}.json", json.dumps(row | {"status": "success"}, indent=4).encode()


def write_img2dataset_files(folder: Path, rows: int) -> Path:
    (folder / "00000").mkdir()
    for name, content in img2dataset_members():
        (folder / "00000" / name).write_bytes(content)
    for number in range(1, rows // _SHARD_ROWS):
        (folder / f"{number:05d}").symlink_to("00000")
    return folder


def write_img2dataset_tars(folder: Path, rows: int) -> Path:
    with tarfile.open(folder / "00000.tar", "w") as tar:
        for name, content in img2dataset_members():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    for number in range(1, rows // _SHARD_ROWS):
        (folder / f"{number:05d}.tar").symlink_to("00000.tar")
    return folder


SOURCES = {
    "csv": lambda folder, rows: write_table(folder, rows, "labels.csv", pyarrow.csv.CSVWriter),
    "parquet": lambda folder, rows: write_table(folder, rows, "labels.parquet", pq.ParquetWriter),
    "folders": write_folders,
    "lists": write_lists,
    "img2dataset-parquet": write_img2dataset_parquet,
    "img2dataset-files": write_img2dataset_files,
    "img2dataset-tars": write_img2dataset_tars,
}


class PlannedError(Exception):
    """It ends the command where the packing would start."""


def pretend_to_pack(packer: Any, task: Any) -> None:
    from fastnoisy.randomness import hash_ids
    from fastnoisy.shards.fingerprints import DTYPE, LENGTH
    from fastnoisy.shards.receipts import Receipt, write_receipt

    rows = task.rows
    is_copy, is_near_copy = (rows % _COPY_EVERY == remainder for remainder in (1, 2))
    digests = (hash_ids(rows - is_copy, "digest") >> np.uint64(1)).astype(np.int64)
    originals = rows - is_copy - 2 * is_near_copy
    bits = hash_ids((16 * originals[:, None] + np.arange(16)).ravel(), "fingerprint")
    fingerprints = bits.view(DTYPE).reshape(len(rows), -1)[:, :LENGTH] // 256 + is_near_copy[:, None]
    sizes = np.full(len(rows), 256)
    places = np.stack([rows, 1024 * np.arange(len(rows)), sizes, sizes, sizes, digests, packer.listing.given[rows]], 1)
    entry = None
    if packer.stores:
        (packer.folder / task.name).touch()
        entry = {"name": task.name, "bytes": 0, "sha256": ""}
    write_receipt(packer.folder, task, Receipt(places, fingerprints, entry, [], [], ""))


def peak_mb() -> int:
    """getrusage would report the parent's peak, which a child inherits."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 // 10**6


def measure_here(source: Path, is_whole: bool, val_fraction: float | None) -> dict[str, Any]:
    from fastnoisy.shards.packing import Packer
    from fastnoisy.shards.writer import shard

    line: dict[str, Any] = {}
    pretending = 0.0

    def pack(packer: Packer, task: Any) -> None:
        nonlocal pretending
        now = time.process_time()
        if not line:
            line["listed"] = len(packer.listing.keys)
            line["plan"] = {"cpu_seconds": round(now - started, 1), "peak_mb": peak_mb()}
        if not is_whole:
            raise PlannedError
        pretend_to_pack(packer, task)
        pretending += time.process_time() - now

    Packer.__call__ = pack
    started = time.process_time()
    with tempfile.TemporaryDirectory() as data, suppress(PlannedError):
        report = shard(source, data, workers=1, val_fraction=val_fraction)
        line["whole"] = {"cpu_seconds": round(time.process_time() - started - pretending, 1), "peak_mb": peak_mb()}
        line["copies"] = report["duplicates"]["samples"]
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000], help="multiples of 10,000")
    parser.add_argument("--only", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--val-fraction", type=float)
    parser.add_argument("--source", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.source:
        print(json.dumps(measure_here(options.source, options.whole, options.val_fraction)))
        return
    for kind in options.only:
        for rows in options.rows:
            with tempfile.TemporaryDirectory() as scratch:
                source = SOURCES[kind](Path(scratch), rows)
                command = [sys.executable, "-m", "benchmarks.listing", *sys.argv[1:], "--source", str(source)]
                done = subprocess.run(command, capture_output=True, text=True)
            line = json.loads(done.stdout) if done.returncode == 0 else {"error": done.stderr.strip()[-1000:]}
            print(json.dumps({"source": kind, "rows": rows} | line), flush=True)


if __name__ == "__main__":
    main()
