"""What the benchmarks share: their images, their subprocesses and their report."""

import csv
import json
import os
import platform
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastnoisy.shards.format import SPLITS
from fastnoisy.shards.sources import read_source
from fastnoisy.shards.sources.listing import Columns
from fastnoisy.storage.files import atomic

ROOT = Path(__file__).parent.parent
CLASSES = 14


def find_or_make_photos(photos: Path | None, scratch: Path) -> list[Path]:
    """Return the JPEGs under `photos`; or make some with the size and the file size of shop photos (400x533, 30 kB)."""
    if photos is not None:
        return sorted(photos.resolve().rglob("*.jpg"))
    rng, paths = np.random.default_rng(0), [scratch / f"photo-{number}.jpg" for number in range(64)]
    for path in paths:
        layers = [
            np.asarray(Image.fromarray(rng.integers(top, size=shape, dtype=np.uint8)).resize((400, 533), Image.BICUBIC))
            for top, shape in ((170, (6, 5, 3)), (40, (30, 24, 3)), (40, (220, 170)))
        ]
        Image.fromarray(
            np.clip(layers[0].astype(int) + layers[1] + layers[2][..., None], 0, 255).astype(np.uint8)
        ).save(path)
    return paths


def write_table(folder: Path, photos: list[Path], samples: int) -> Path:
    """List the photos over and over under new names, with arbitrary labels in the columns `label` and `truth`."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(samples // len(photos) + 2):
        (folder / str(number)).symlink_to(photos[0].anchor, target_is_directory=True)
    with (folder / "labels.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "label", "truth", "split"])
        for row in range(samples + CLASSES):
            path = f"{row // len(photos)}{photos[row % len(photos)]}"
            table.writerow([path, row % CLASSES, rng.integers(CLASSES), "train" if row < samples else "val"])
    return folder / "labels.csv"


def run_module(module: str, *arguments: object, timeout: float | None = None) -> str:
    """Run `python -m module` on the checkout's code, and return its stdout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": path}, timeout=timeout)


def timed_module(module: str, *arguments: object) -> tuple[str, float]:
    """Return a command's stdout, and its seconds from start to exit."""
    started = time.perf_counter()
    return run_module(module, *arguments), time.perf_counter() - started


def epoch_lines(run: Path) -> list[dict[str, Any]]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "val_accuracy" in line]


def machine() -> dict[str, Any]:
    names = [line.partition(": ")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": names[0] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "torch": torch.__version__,
    }


def write_subset(source: Path, columns: Columns, train: int, val: int, folder: Path) -> Path:
    """Write a table of a source's first training images, the next ones as val, and all of its test images.

    Its column `label` has the given labels, and `truth` the best ones that the source has.
    """
    if (path := folder / "labels.csv").exists():
        return path
    listing = read_source(source, columns)
    first, test = (np.flatnonzero(listing.split == SPLITS.index(split)) for split in ("train", "test"))
    rows = [*((row, "train") for row in first[:train]), *((row, "val") for row in first[train : train + val])]
    truth, names = np.maximum(listing.verified, listing.oracle), [*listing.classes, ""]
    folder.mkdir(parents=True, exist_ok=True)
    with atomic(path) as temporary, temporary.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "split", "label", "truth"])
        for row, split in [*rows, *((row, "test") for row in test)]:
            (folder / str(row)).write_bytes(listing.origin.read(listing.keys[row].as_py(), listing.place[row]))
            given = listing.given[row]
            table.writerow([row, split, names[given], names[truth[row] if truth[row] >= 0 else given]])
    return path


def watch(*arguments: object) -> dict[str, Any]:
    """Run Python. Return its stdout, its seconds, and each quarter second's memory of all its processes together.

    Memory is the proportional set size, which counts a page that they share once.
    """
    import psutil

    started, memory = time.perf_counter(), []
    with tempfile.TemporaryFile("w+") as out:
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=out, cwd=ROOT)
        while True:
            try:
                status = process.wait(0.25)
                break
            except psutil.TimeoutExpired:
                with suppress(psutil.Error):
                    memory.append(sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
        if status:
            raise subprocess.CalledProcessError(status, process.args)
        out.seek(0)
        return {"seconds": time.perf_counter() - started, "memory": memory, "stdout": out.read()}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
