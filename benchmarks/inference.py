"""`predict` and feature extraction beside a tuned timm loop with its own DataLoader. It prints JSON.

    python -m benchmarks.inference [--photos DIR] [--cases NAME...] [--seconds S] [--tiny]

The peer gets bf16, channels_last, inference_mode and our allocator settings. Trials choose its batch size, its workers,
and autocast or bf16 weights. Each case has three rows, in images/s:

    pass     the network alone, on ready tensors
    steady   from the JPEGs to the outputs, in a warm process, less the time of a job of one image
    command  the same job from start to exit: `fastnoisy predict`, or `fastnoisy audit`, which also ranks and reports

Features are read from shards, whose packing is not timed.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fastnoisy
from benchmarks import inference_peer as peer
from benchmarks.common import CLASSES, find_or_make_photos, machine, run_module, write_table
from fastnoisy.distributed.devices import compute_dtype, keep_freed_memory
from fastnoisy.distributed.workers import usable_cores
from fastnoisy.distributed.world import join_world
from fastnoisy.models.backbone import Backbone
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training.building import build_method, evaluator_for_pass

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
CASES = {
    "predict-resnet50": peer.Job("resnet50.a1_in1k", 224, CLASSES, 0.875),
    "predict-resnet18": peer.Job("resnet18", 224, CLASSES, 0.875),
    "features-dinov2-224": peer.Job(DINOV2, 224, 0, 1.0),
    "features-dinov2-112": peer.Job(DINOV2, 112, 0, 1.0),
}
TINY = peer.Job("resnet18", 32, CLASSES, 0.875), peer.Job(DINOV2, 28, 0, 1.0)
ON_GPU = peer.DEVICE.type == "cuda"
DTYPE = compute_dtype("auto", peer.DEVICE)
PRECISIONS = {torch.bfloat16: ("autocast", "weights"), torch.float32: ("fp32",)}
BATCH_SIZES = (128, 256, 512) if ON_GPU else (8, 32)
OUR_BATCH_SIZE = 256 if ON_GPU else 32
WARM_UP = 20 if ON_GPU else 1
"""Batches. On a GPU they cover the graph's capture."""
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def pass_rate(network: Callable[[torch.Tensor], torch.Tensor], batch_size: int, size: int, seconds: float) -> float:
    images = torch.randn(batch_size, size, size, 3, device=peer.DEVICE).to(DTYPE).permute(0, 3, 1, 2)
    seconds_of(lambda: [network(images) for _ in range(WARM_UP)])
    times = [seconds_of(partial(network, images))]
    while sum(times) < seconds:
        times.append(seconds_of(partial(network, images)))
    return batch_size / float(np.median(times))


def tune_pass(job: peer.Job, model: torch.nn.Module, seconds: float) -> tuple[peer.Job, float]:
    """Return the peer's best precision and batch size, and their rate on ready tensors."""
    rates = {}
    for precision in PRECISIONS[DTYPE]:
        network = peer.tuned_pass(model, precision)
        for batch_size in BATCH_SIZES:
            trial = replace(job, precision=precision, batch_size=batch_size)
            rates[trial] = pass_rate(network, batch_size, job.size, seconds)
    return max(rates.items(), key=lambda item: item[1])


def steady_rate(work: Callable[[int], object], count: int) -> float:
    """Return images/s without the cost of starting, which a job of one image has too."""
    work(1)
    start = seconds_of(partial(work, 1))
    return (count - 1) / max(seconds_of(partial(work, count)) - start, 1e-9)


def prepare_predict(job: peer.Job, paths: list[Path], folder: Path) -> tuple[Callable[[int], object], list[object]]:
    """Return our job on the first so many photos, and the arguments of our command on all."""
    data, run = folder / "data", folder / "run"
    fastnoisy.shard(write_table(folder / "few", paths, CLASSES), data, keep_leaks=True)
    options = {"method": "ce", "epochs": 1, "batch_size": CLASSES, "engine": "torch", "lr": 1e-6}
    fastnoisy.train(data, run, model=job.model, image_size=job.size, eval_crop=job.crop, **options)
    (inputs := folder / "photos").mkdir()
    for number, path in enumerate(paths):
        (inputs / f"{number}.jpg").symlink_to(path)
    return lambda count: fastnoisy.predict(run, paths[:count]), ["predict", run, inputs, "--out", folder / "out.csv"]


def prepare_features(job: peer.Job, paths: list[Path], folder: Path) -> tuple[Callable[[int], object], list[object]]:
    data, world = folder / "data", join_world()
    fastnoisy.shard(write_table(folder / "source", paths, len(paths)), data, keep_leaks=True)
    settings = Settings(method="ce", model=job.model, image_size=job.size, eval_crop=1, batch_size=OUR_BATCH_SIZE)
    dataset = Dataset(data)
    ids = dataset.split("train")
    evaluator = evaluator_for_pass(build_method(settings, 2, world, pretrained=True), dataset, ids, job.size, world)
    if len(ids) != len(paths):
        raise SystemExit(f"The shards hold {len(ids)} of the {len(paths)} photos, so the jobs would differ.")
    command = ["audit", data, folder / "audit", "--model", job.model, "--image-size", job.size]
    return lambda count: evaluator.features(ids[:count], job.size).cpu(), command


def row(ours: float, theirs: float) -> dict[str, float]:
    return {"fastnoisy": round(ours, 1), "timm": round(theirs, 1), "ratio": round(ours / theirs, 2)}


def measure(job: peer.Job, photos: list[Path], seconds: float, folder: Path, *, commands: bool) -> dict[str, Any]:
    """Each timed job takes the peer about `seconds`."""
    model = peer.load(job)
    job, peer_rate = tune_pass(job, model, seconds / 16)
    ours = Backbone(job.model, pretrained=True, image_size=job.size).to(peer.DEVICE).inference(DTYPE)
    result: dict[str, Any] = {"pass": row(pass_rate(ours, OUR_BATCH_SIZE, job.size, seconds / 8), peer_rate)}

    batches = max(round(peer_rate * seconds / OUR_BATCH_SIZE), 2)
    paths = list(itertools.islice(itertools.cycle(photos), batches * OUR_BATCH_SIZE))
    names, network, cores = list(map(str, paths)), peer.tuned_pass(model, job.precision), usable_cores()

    def peer_steady(trial: peer.Job) -> float:
        return steady_rate(lambda count: peer.run(trial, network, names[:count]), len(paths))

    trials = [replace(job, workers=workers) for workers in sorted({0 if cores <= 2 else cores // 4, cores // 2, cores})]
    job, peer_rate = max(((trial, peer_steady(trial)) for trial in trials), key=lambda pair: pair[1])
    work, command = (prepare_predict if job.classes else prepare_features)(job, paths, folder)
    result["steady"] = row(steady_rate(work, len(paths)), peer_rate)

    if commands:
        (order := folder / "peer.json").write_text(json.dumps({"job": asdict(job), "paths": names}))
        our_seconds = seconds_of(lambda: run_module("fastnoisy", *command))
        peer_seconds = seconds_of(lambda: run_module("benchmarks.inference_peer", order))
        result["command"] = row(len(paths) / our_seconds, len(paths) / peer_seconds)
    return result | {"images": len(paths), "peer": asdict(job)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; made-up ones if unset")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=2.0, help="about how long each of the peer's jobs takes")
    parser.add_argument("--no-commands", action="store_true", help="leave out the rows from start to exit")
    parser.add_argument("--tiny", action="store_true", help="check the logic on small images; the rates mean nothing")
    options = parser.parse_args()
    jobs = {name: CASES[name] for name in options.cases}
    if options.tiny:
        jobs, options.seconds = dict(zip(("predict", "features"), TINY, strict=True)), 0.01
    keep_freed_memory()
    os.environ.update(KEEP_FREED_MEMORY)  # for the commands
    results: dict[str, Any] = {"machine": machine()}
    with tempfile.TemporaryDirectory() as scratch:
        photos = find_or_make_photos(options.photos, Path(scratch))
        for name, job in jobs.items():
            (folder := Path(scratch, name)).mkdir()
            commands = not (options.no_commands or options.tiny)
            results[name] = measure(job, photos, options.seconds, folder, commands=commands)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
