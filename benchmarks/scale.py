"""A million small images, and indexes of up to a hundred million. It prints JSON, and needs 10 GB in SCRATCH.

    python -m benchmarks.scale SCRATCH [--only PART...] [--rows N...] [--cases CASE...]

The parts build on each other's files: shard, then train, resume and relabel. index and checkpoint stand alone, and run
at each of --rows. They need up to 7 GB in TMPDIR as well.

index runs `train` as far as its first batch of 256, with no shared array built yet. Its figures, over all ranks:

    private_peak_above_imports   the peak of anonymous memory, less what torch and fastnoisy's imports took
    mapped_pss                   the pages of shared arrays that have been touched, each counted once
    memory                       their sum
    mapped_files                 all of the shared arrays, which an epoch brings into the page cache once for each node
"""

import argparse
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.common import CLASSES, epoch_lines, machine, run_module, watch
from benchmarks.large_index import CLASSES as MANY_CLASSES
from benchmarks.large_index import write_index
from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.loading.order import training_plans
from fastnoisy.methods import Stage
from fastnoisy.methods.auto import Auto
from fastnoisy.methods.base import Services, Tensors
from fastnoisy.methods.dat import Dat
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, MANIFEST
from fastnoisy.shards.labels import Labels
from fastnoisy.training.building import build_method
from fastnoisy.training.engines.plain import TorchEngine
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.run_state import RunState
from fastnoisy.training.saving import Saver
from fastnoisy.training.splits import choose_splits

MILLION, HELD_OUT = 1_000_000, 5000
PARTS = ["shard", "train", "resume", "relabel", "index", "checkpoint"]
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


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
    flags = (
        "--recipe demo --image-size 8 --epochs 1 --batch-size 1024 --clean-ratio 0.125 --engine deepspeed --loader dali"
    )
    done = watch(
        *TWO_RANKS,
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


CASES = {
    "ce": {"method": "ce"},
    "two_ranks": {"method": "ce"},
    "order_shards": {"method": "ce", "order": "shards"},
    "auto_from_scratch": {"method": "auto"},
    "no_val_split": {"method": "ce"},
}


def index(scratch: Path, rows: int, cases: list[str]) -> dict[str, Any]:
    results = {}
    for case in cases:
        has_val = case != "no_val_split"
        data = scratch / f"index-{rows}{'' if has_val else '-no-val'}"
        if not (data / MANIFEST).exists():
            shutil.rmtree(data, ignore_errors=True)
            write_index(data, rows, has_val=has_val)
        shutil.rmtree(run := scratch / "index-run", ignore_errors=True)
        job = ["benchmarks.large_index", data, run, json.dumps(CASES[case] | {"batch_size": 256})]
        command = [*TWO_RANKS[1:], "-m", *job] if case == "two_ranks" else job
        results[case] = json.loads(run_module(*command))
    return results


def checkpoint(scratch: Path, rows: int) -> dict[str, Any]:
    """Save ResNet50's state three times. auto has a teacher, a whole table of targets, and kept weights."""
    world = World(torch.device("cpu"))
    given = np.full(rows, ABSENT, np.int32)
    given[:MANY_CLASSES] = np.arange(MANY_CLASSES)
    labels = Labels(given, np.broadcast_to(np.int32(ABSENT), rows))
    results = {}
    for name, teacher in (("ce", "none"), ("auto", "vit_base_patch14_dinov2.lvd142m")):
        shutil.rmtree(scratch / "checkpoints", ignore_errors=True)
        folder = RunFolder(scratch / "checkpoints")
        settings = Settings(method=name, model="resnet50", teacher=teacher, batch_size=256)
        method = build_method(settings, MANY_CLASSES, world, pretrained=False)
        method.prepare(labels, SimpleNamespace(cluster=world, device=world.device))  # type: ignore[arg-type]
        state = RunState(method, TorchEngine(method.module, method.settings, world), world)
        if isinstance(method, Auto):
            state.keep("best")
            with method.targets.rewriting() as write:
                write(np.arange(MANY_CLASSES), torch.rand(MANY_CLASSES, MANY_CLASSES))
        saver = Saver(folder, state, world, 2, lambda: None)
        seconds = []
        for step in (1, 2, 3):
            state.position.step = step
            started = time.process_time()
            saver.save()
            saver.writer.wait()
            seconds.append(round(time.process_time() - started, 2))
        results[name] = {
            "checkpoint_bytes": folder.checkpoints()[-1].stat().st_size,
            "written_once": {name: (folder.path / name).stat().st_size for name in folder.attachments()},
            "cpu_seconds_of_each_save": seconds,
        }
    shutil.rmtree(scratch / "checkpoints")
    return results


def main() -> None:
    def at_each_size(part: Callable[..., dict[str, Any]], *arguments: Any) -> Callable[[Path], dict[int, Any]]:
        return lambda scratch: {rows: part(scratch, rows, *arguments) for rows in options.rows}

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000, MILLION, 10 * MILLION, 100 * MILLION])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    parts: dict[str, Callable[[Path], Any]] = {part.__name__: part for part in (shard, train, resume, relabel)}
    parts |= {"index": at_each_size(index, options.cases), "checkpoint": at_each_size(checkpoint)}
    results = {name: parts[name](options.scratch.resolve()) for name in options.only}
    print(json.dumps({"machine": machine(), **results}, indent=1))


if __name__ == "__main__":
    main()
