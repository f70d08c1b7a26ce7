"""`fastnoisy shard` on each kind of source, beside the library that users would read it with. It prints JSON.

    python -m benchmarks.sources TABLE [--images N] [--only KIND...] [--memory]

TABLE has the columns path and --label-column. Its JPEGs are listed over and over until there are N, and written in each
layout. A peer lists the source, gets each image's label, and decodes the image with Pillow. `read` is fastnoisy doing
the same; `shard` also hashes the images, looks for copies, and writes the data set. Each runs in a process of its own,
on one core, and the seconds are CPU time without imports. --memory skips the peers, and pads each image to several
sizes, to show whether the peak grows with a source's bytes.
"""

import argparse
import csv
import io
import itertools
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

Sample = tuple[str, str, bytes]
"""An id, a label and a JPEG."""

SOURCES = {
    "folders": "folders",
    "kaggle": "kaggle/labels.csv",
    "imagefolder": "imagefolder",
    "img2dataset": "img2dataset",
    "zip": "images.zip",
    "tar": "images.tar",
    "tar.gz": "images.tar.gz",
    "parquet": "train.parquet",
}
PADDED_BYTES = (0, 2**15, 2**17)
_BATCH = 10_000
"""Images in one of img2dataset's folders, by its default."""


def samples_of(table: Path, column: str, count: int, padding: int) -> Iterator[Sample]:
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    for number, row in zip(range(count), itertools.cycle(rows)):
        jpeg = (table.parent / row["path"]).read_bytes()
        yield f"{number:09d}", row[column], jpeg + os.urandom(padding) + jpeg[-2:] if padding else jpeg


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_source(kind: str, source: Path, samples: Iterable[Sample]) -> None:
    if kind == "zip":
        with zipfile.ZipFile(source, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, label, jpeg in samples:
                archive.writestr(f"images/{label}/{name}.jpg", jpeg)
    elif kind.startswith("tar"):
        with tarfile.open(source, "w:gz", compresslevel=1) if kind == "tar.gz" else tarfile.open(source, "w") as tar:
            for name, label, jpeg in samples:
                info = tarfile.TarInfo(f"images/{label}/{name}.jpg")
                info.size = len(jpeg)
                tar.addfile(info, io.BytesIO(jpeg))
    elif kind == "parquet":
        write_parquet(source, list(samples))
    else:
        write_files(kind, source, samples)


def write_files(kind: str, source: Path, samples: Iterable[Sample]) -> None:
    lines = []
    for name, label, jpeg in samples:
        batch = f"{int(name) // _BATCH:05d}/{name}"
        if kind == "folders":
            write_file(source / label / f"{name}.jpg", jpeg)
        elif kind == "kaggle":
            write_file(source.parent / "train" / f"{name}.jpg", jpeg)
            lines.append(f"{name},{label}")
        else:
            write_file(source / f"{batch}.jpg", jpeg)
            lines.append(json.dumps({"file_name": f"{batch}.jpg", "label": label}))
        if kind == "img2dataset":
            fields = {"label": label, "url": f"https://example.org/{name}", "key": name, "status": "success"}
            write_file(source / f"{batch}.json", json.dumps(fields, indent=4).encode())
    if kind == "kaggle":
        source.write_text("\n".join(["id,breed", *lines]))
    elif kind == "imagefolder":
        (source / "metadata.jsonl").write_text("\n".join(lines))


def write_parquet(source: Path, samples: list[Sample]) -> None:
    """Write it as `datasets` does, in row groups of 100."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    classes = sorted({label for _, label, _ in samples})
    features = {"image": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    columns = {
        "image": [{"bytes": jpeg, "path": f"{name}.jpg"} for name, _, jpeg in samples],
        "label": [classes.index(label) for _, label, _ in samples],
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), source, row_group_size=100)


def peer_reader(kind: str, source: Path, scratch: Path) -> Callable[[], Iterable[tuple[Any, Any]]]:
    """Import the peer, and return a function that yields its labels with its images, as files or opened."""
    if kind == "folders":
        from torchvision.datasets import ImageFolder

        return lambda: ((label, image) for image, label in ImageFolder(source))
    if kind == "kaggle":
        import pandas

        return lambda: (
            (row.breed, f"{source.parent}/train/{row.id}.jpg")
            for row in pandas.read_csv(source, dtype=str).itertuples()
        )
    if kind in ("imagefolder", "parquet"):
        os.environ |= {"HF_HOME": str(scratch / "hub"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        from datasets import load_dataset

        where = {"data_files" if kind == "parquet" else "data_dir": str(source)}
        return lambda: ((row["label"], row["image"]) for row in load_dataset(kind, split="train", **where))
    if kind == "img2dataset":
        return lambda: ((json.loads(p.with_suffix(".json").read_bytes())["label"], p) for p in source.glob("*/*.jpg"))

    def members() -> Iterator[tuple[str, io.BytesIO]]:
        if kind == "zip":
            with zipfile.ZipFile(source) as archive:
                yield from ((name.split("/")[1], io.BytesIO(archive.read(name))) for name in archive.namelist())
        else:
            with tarfile.open(source) as tar:
                yield from ((info.name.split("/")[1], io.BytesIO(tar.extractfile(info).read())) for info in tar)

    return members


def contender(name: str, kind: str, source: Path, scratch: Path) -> Callable[[], int]:
    """Import what it needs, and return a function that does its work and counts the images."""
    if name == "peer":
        reader = peer_reader(kind, source, scratch)

        def decode() -> int:
            images = (image if isinstance(image, Image.Image) else Image.open(image) for _, image in reader())
            return sum(image.load() is not None for image in images)

        return decode

    from fastnoisy.shards.images import prepare_image
    from fastnoisy.shards.sources import read_source
    from fastnoisy.shards.sources.listing import Columns
    from fastnoisy.shards.writer import shard

    def read() -> int:
        listing = read_source(source, Columns())
        images = map(listing.origin.read, listing.keys.to_pylist(), listing.place.tolist())
        return sum(prepare_image(image, for_shard=True).width > 0 for image in images)

    return read if name == "read" else lambda: shard(source, scratch / "data", workers=1)["splits"]["train"]["samples"]


def measure_here(name: str, kind: str, source: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        work = contender(name, kind, source, Path(scratch))
        started = time.process_time()
        images = work()
        seconds = time.process_time() - started
    # getrusage would report the parent's peak, which a child inherits.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    print(json.dumps({"images": images, "cpu_seconds": round(seconds, 2), "peak_mb": peak // 1024}))


def measure(name: str, kind: str, source: Path) -> dict[str, Any]:
    """This module does not use benchmarks.common, which would put torch into every peak."""
    command = [sys.executable, "-m", "benchmarks.sources", str(source), "--only", kind, "--contender", name]
    done = subprocess.run(command, capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else {"error": done.stderr.strip()[-300:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--only", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--contenders", nargs="+", choices=("peer", "read", "shard"), default=["peer", "read", "shard"])
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        measure_here(options.contender, options.only[0], options.table)
        return
    for kind, padding in itertools.product(options.only, PADDED_BYTES if options.memory else [0]):
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, SOURCES[kind])
            write_source(kind, source, samples_of(options.table, options.label_column, options.images, padding))
            line: dict[str, Any] = {"source": kind}
            if kind in ("zip", "tar", "tar.gz", "parquet"):
                line["mb"] = source.stat().st_size // 2**20
            line |= {
                name: measure(name, kind, source) for name in (["shard"] if options.memory else options.contenders)
            }
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
