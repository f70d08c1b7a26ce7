"""What methods, checkpoints and engines cost. It prints JSON.

    python -m benchmarks.overheads DATA [--only PART...]

methods       each method's step, for an image that passes a backbone, against cross-entropy's
checkpoints   how long ResNet50's checkpoints hold training up
exchange      a step of ResNet50 on two ranks: its waits for the device, and each rank's bytes, asked for and sent
table         the memory of per-sample state for 10 million samples and 1,000 classes, with its checkpoint
"""

import argparse
import itertools
import json
import resource
import statistics
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

import fastnoisy
from benchmarks.common import CLASSES, machine, watch
from benchmarks.step_costs import counted_costs
from fastnoisy.distributed.devices import keep_freed_memory
from fastnoisy.distributed.world import World, join_world
from fastnoisy.loading.batches import Batch
from fastnoisy.methods import METHODS, SampleTable
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training import checkpoints
from fastnoisy.training.building import build_evaluator, build_method, pixels_of
from fastnoisy.training.engines import choose_engine
from fastnoisy.training.engines.plain import TorchEngine
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.trainer import Trainer

SMALL: dict[str, Any] = {"pretrained": False, "image_size": 64, "batch_size": 32}


def methods(data: Path) -> dict[str, Any]:
    """The methods take their steps in turn, on the same 48 images, so that the machine's drift hits all alike."""
    dataset, world, steps = Dataset(data), World(torch.device("cpu")), {}
    labels, times = dataset.labels.only(dataset.split("train")), {name: [] for name in METHODS}
    keep_freed_memory()
    for name in METHODS:
        method = build_method(
            Settings(method=name, model="resnet18", **SMALL), len(dataset.classes), world, pretrained=False
        )
        engine = TorchEngine(method.module, method.settings, world)
        trainer = Trainer(build_evaluator(method, dataset, world), engine, labels.with_any(), RunFolder("unused"), bool)
        method.prepare(labels, trainer.services)
        rows = (48,) if len(method.start_epoch(6, method.stages()[-1])) == 1 else (32, 16)
        images = torch.randn(48, 3, 64, 64).to(pixels_of(method, world).dtype, memory_format=torch.channels_last)
        batch = Batch(images, torch.from_numpy(labels.with_both()[:48]), torch.full((48,), 1 / 48), rows)
        steps[name] = (
            partial(trainer._step, map(method.before, itertools.repeat(batch)), 0.1, 0.3),
            len(method.module.backbones()),
        )
    for _ in range(15):
        for name, (step, backbones) in steps.items():
            started = time.process_time()
            step()
            times[name].append((time.process_time() - started) / backbones)
    return {
        name: statistics.median(a / b for a, b in zip(own, times["ce"], strict=True)) for name, own in times.items()
    }


def checkpoint_stall(data: Path) -> dict[str, Any]:
    """The run's extra time also has what the background writer takes from the training's cores."""
    runs = []
    for minutes in (10, 0.05, 10, 0.05):
        with tempfile.TemporaryDirectory() as run:
            summary = fastnoisy.train(
                data, run, method="ce", epochs=2, checkpoint_minutes=minutes, log_every=10**6, **SMALL
            )
            runs.append(summary | {"saves": len((Path(run) / "metrics.jsonl").read_text().splitlines())})
    rare, often = (min(runs[first::2], key=lambda run: run["seconds"]) for first in (0, 1))
    stall, interval = often["checkpoint_stall_seconds"] / often["saves"], 60 * Settings().checkpoint_minutes
    extra = (often["seconds"] - rare["seconds"]) / (often["saves"] - rare["saves"])
    return {"stall_seconds": stall, "extra_seconds": extra, "share_at_the_default": max(stall, extra) / interval}


def engine_costs(model: str) -> dict[str, Any]:
    """Return each engine's costs in one step, as means over the ranks. `bytes_sent` has all traffic on loopback."""
    results, world = {}, join_world()
    images = torch.randn(2, 3, 32, 32, device=world.device)
    batch = Batch(images, torch.arange(2), torch.ones(2), (2,))

    def sent() -> int:
        world.vote([0])()  # all ranks have come this far
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    for name, stage in (("ddp", 0), ("zero1", 1), ("zero2", 2), ("zero3", 3)):
        settings = Settings(method="ce", model=model, zero_stage=stage or 1, **SMALL)
        method = build_method(settings, CLASSES, world, pretrained=False)
        kind = choose_engine("deepspeed" if stage else "torch", world)
        with closing(kind(method.module, method.settings, world)) as engine:
            step = partial(engine.train_pass, batch, lambda outputs: outputs[0].square().mean(), ends_step=True)
            for _ in range(3):  # DDP rebuilds its buckets, ZeRO-3 learns the layers' order, and timers start late
                step()
            before = sent()
            with counted_costs() as costs:
                step()
            costs["bytes_sent"] = (sent() - before) // world.size
            ranks = world.collect(costs.copy)
            results[name] = {key: statistics.mean(rank[key] for rank in ranks) for key in costs}
    return results


def meter_engines() -> None:
    results = engine_costs("resnet50")
    if join_world().is_main:
        print(json.dumps(results))


def exchange(data: Path) -> dict[str, Any]:
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--no-python",
    ]
    script = "from benchmarks.overheads import meter_engines; meter_engines()"
    return json.loads(watch(*launcher, sys.executable, "-c", script)["stdout"])


def fill_table() -> None:
    table, started = SampleTable(10_000_000, 1000, World(torch.device("cpu"))), time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        checkpoints.write_tensors(Path(scratch) / "table", checkpoints.copied(table.state_dict()), {})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        json.dumps(
            {"classes_kept": table.values.shape[1], "peak_memory": peak, "seconds": time.perf_counter() - started}
        )
    )


def table(data: Path) -> dict[str, Any]:
    return json.loads(watch("-c", "from benchmarks.overheads import fill_table; fill_table()")["stdout"])


def main() -> None:
    parts = {"table": table, "exchange": exchange, "methods": methods, "checkpoints": checkpoint_stall}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    print(
        json.dumps(
            {"machine": machine(), **{name: parts[name](options.data.resolve()) for name in options.only}}, indent=1
        )
    )


if __name__ == "__main__":
    main()
