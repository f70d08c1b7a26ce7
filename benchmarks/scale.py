"""A million small images, and an index of ten million. It prints JSON, and needs 10 GB in SCRATCH.

    python -m benchmarks.scale SCRATCH [--only PART...]

The parts build on each other's files: shard, then train, resume and relabel. index stands alone.
"""

import argparse
import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from benchmarks.common import CLASSES, epoch_lines, machine, watch
from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.loading.order import training_plans
from fastnoisy.methods import Stage
from fastnoisy.methods.base import Services, Tensors
from fastnoisy.methods.dat import Dat
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import FORMAT, FORMAT_VERSION, INDEX, INDEX_SCHEMA, MANIFEST
from fastnoisy.storage.files import file_entry, write_json
from fastnoisy.training.splits import choose_splits

MILLION, HELD_OUT = 1_000_000, 5000


def write_source(folder: Path) -> None:
    """Write JPEGs of 32 px, each a file of its own and no copy of another. A class is a colour."""
    rng = np.random.default_rng(0)
    colours = [np.random.default_rng(label).integers(40, 216, 3) for label in range(CLASSES)]
    lines = ["path,label,split\n"]
    for number in range(MILLION + 2 * HELD_OUT):
        if number % 1000 == 0:
            (folder / f"images/{number // 1000:04d}").mkdir(parents=True, exist_ok=True)
        name = f"images/{number // 1000:04d}/{number:016d}.jpg"
        pixels = colours[number % CLASSES] + rng.integers(-40, 40, (32, 32, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / name)
        lines.append(f"{name},{number % CLASSES},{('val', 'test', 'train')[min(number // HELD_OUT, 2)]}\n")
    (folder / "tenth.csv").write_text("".join(lines[: 1 + len(lines) // 10]))
    (folder / "whole.csv").write_text("".join(lines))


def shard(scratch: Path) -> dict[str, Any]:
    if not (scratch / "source/whole.csv").exists():
        write_source(scratch / "source")
        os.sync()
    results = {}
    for name, count in (("tenth", 101_000), ("whole", 1_010_000)):
        shutil.rmtree(scratch / name, ignore_errors=True)
        flags = ["--noise", "symmetric:0.4", "--verified-fraction", 0.05]
        done = watch("-m", "fastnoisy", "shard", scratch / f"source/{name}.csv", scratch / name, *flags)
        results[name] = {"microseconds_an_image": done["seconds"] / count * 1e6, "peak_memory": max(done["memory"])}
    return results


class CountingDat(Dat):
    """Fails unless the main stream has brought each sample exactly once."""

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        self.visits = torch.zeros(len(self.labels), dtype=torch.int32, device=self.labels.device)
        return super().start_epoch(epoch, stage)

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        self.visits.index_add_(0, batch.ids[: batch.rows[0]], (batch.weights[: batch.rows[0]] > 0).int())
        return super().between(outputs, batch)

    def end_epoch(self, epoch: int, services: Services) -> None:
        visits = services.cluster.sum(self.visits).cpu()
        assert visits.sum() == MILLION and (visits[self.ids] == 1).all()


def train(scratch: Path) -> dict[str, Any]:
    shutil.rmtree(run := scratch / "run", ignore_errors=True)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    flags = (
        "--recipe demo --image-size 8 --epochs 1 --batch-size 1024 --clean-ratio 0.125 --engine deepspeed --loader dali"
    )
    done = watch(
        *launcher,
        "-m",
        "fastnoisy",
        "train",
        scratch / "whole",
        run,
        *flags.split(),
        "--method",
        "benchmarks.scale:CountingDat",
    )
    score, (line,) = json.loads(watch("-m", "fastnoisy", "eval", run, "--json")["stdout"]), epoch_lines(run)
    return {
        "each_sample_once": True,
        "images_per_second": line["backbone_images"] / line["train_seconds"],
        "memory_by_fifth_of_the_run": [int(part.max()) for part in np.array_split(done["memory"], 5)],
        "test": {name: score[name] for name in ("samples", "accuracy")},
    }


def first_plan(data: Path, first_step: int = 0, order: Any = "global") -> float:
    """Return the seconds from a data set's path to a batch's ids, by the steps that `train` takes."""
    started, settings = time.perf_counter(), Settings(batch_size=1000, order=order)
    dataset = Dataset(data)
    dataset.fingerprint()
    ids = dataset.labels.only(choose_splits(dataset, settings).train).with_given()
    next(training_plans(dataset, [Stream(ids, 1000)], settings, 0, 224, World(torch.device("cpu")), first_step))
    return time.perf_counter() - started


def resume(scratch: Path) -> dict[str, Any]:
    times = np.array([[first_plan(scratch / "whole", step) for step in (0, 900)] for _ in range(5)]).min(0)
    return {"seconds_to_sample_0": times[0], "seconds_to_sample_900000": times[1]}


def relabel(scratch: Path) -> dict[str, Any]:
    keys, results = Dataset(scratch / "whole").keys(), {}
    for count in (1000, MILLION):
        (path := scratch / "decisions.csv").write_text("path,label\n" + "".join(f"{key},3\n" for key in keys[:count]))
        results[f"seconds_for_{count}_decisions"] = watch("-m", "fastnoisy", "relabel", scratch / "whole", path)[
            "seconds"
        ]
        watch("-m", "fastnoisy", "relabel", scratch / "whole", "--undo")
    return results


def write_index(folder: Path, rows: int = 10 * MILLION) -> None:
    """The shards are empty files: opening a data set reads only their sizes."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, ids = np.random.default_rng(0), np.arange(rows)
    columns = {
        name: rng.integers(top, size=rows) + 200 for name, top in (("length", 90_000), ("width", 900), ("height", 900))
    }
    columns |= {
        "id": ids,
        "shard": ids // 1000,
        "offset": rng.integers(10**8, size=rows),
        "digest": rng.integers(2**62, size=rows),
    }
    columns |= {
        "key": pa.array(rng.integers(2**62, size=rows)).cast(pa.large_string()),
        "split": (ids >= rows - HELD_OUT).astype(np.int8),
    }
    columns |= {"given": rng.integers(1000, size=rows), "verified": pa.nulls(rows), "oracle": pa.nulls(rows)}
    columns |= {"group": columns["digest"], "fingerprint": pa.nulls(rows, INDEX_SCHEMA.field("fingerprint").type)}
    pq.write_table(pa.table(columns, INDEX_SCHEMA), folder / INDEX)
    shards = [folder / f"train-{number:06d}.tar" for number in range(rows // 1000)]
    listed = [file_entry(path.name, path) for path in shards if path.touch() is None]
    manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "classes": list(map(str, range(1000)))}
    write_json(
        folder / MANIFEST, manifest | {"settings": {}, "index": file_entry(INDEX, folder / INDEX), "shards": listed}
    )


def open_index(folder: str, order: str) -> None:
    def resident() -> int:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    imports = resident()
    print(
        json.dumps(
            {"seconds": first_plan(Path(folder), 0, order), "peak_memory": resident(), "of_which_imports": imports}
        )
    )


def index(scratch: Path) -> dict[str, Any]:
    if not (scratch / "index" / MANIFEST).exists():
        write_index(scratch / "index")
    script = "import sys; from benchmarks.scale import open_index; open_index(*sys.argv[1:])"
    return {
        order: json.loads(watch("-c", script, scratch / "index", order)["stdout"]) for order in ("global", "shards")
    }


def main() -> None:
    parts = {part.__name__: part for part in (shard, train, resume, relabel, index)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    print(
        json.dumps(
            {"machine": machine(), **{name: parts[name](options.scratch.resolve()) for name in options.only}}, indent=1
        )
    )


if __name__ == "__main__":
    main()
