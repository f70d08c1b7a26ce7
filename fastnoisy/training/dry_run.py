"""`train --dry-run`: what a job would choose, and the memory and the time that it would take."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from fastnoisy.console import say
from fastnoisy.distributed.devices import peak_memory
from fastnoisy.distributed.workers import usable_cores
from fastnoisy.distributed.world import World
from fastnoisy.features import Encoder
from fastnoisy.settings import Settings
from fastnoisy.storage.urls import PathLike
from fastnoisy.training.decoder_choice import choose_for_run
from fastnoisy.training.job import Job, plan_job
from fastnoisy.training.ledger import START_UP, TEACHER, Ledger
from fastnoisy.training.predictions import headline_samples
from fastnoisy.training.rehearsal import Rehearsal
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.seen import Divided
from fastnoisy.training.summary import describe_setup, tell_of_missing_splits
from fastnoisy.training.timing import Duration, Stopwatch

_RECORDED = ("id", "format_version", "grouping", "decoder_trials")
"""What all ranks need of an earlier run's record."""


def estimate(data: PathLike, folder: RunFolder, settings: Settings, world: World) -> dict[str, Any]:
    """Start as the real run would, with the same refusals, and rehearse the rest. All ranks get the result."""
    ledger = Ledger(Stopwatch(world))
    start = ledger.watch.now()
    job = plan_job(data, folder, settings, world)
    record = world.on_main(lambda: _checked_record(job))
    job.check_label_version()
    val = job.val_without_leaks(folder.seen(record) if record else Divided(job.dataset, job.splits))
    decoder, trials = choose_for_run(job.settings, job.dataset, job.used_ids, job.cached, record, world)

    with job.started(decoder) as (evaluator, engine):
        tell_of_missing_splits(describe_setup(job, evaluator, val), job.dataset)
        rehearsal = Rehearsal(job, evaluator, engine, val, ledger)
        job.method.prepare(job.labels, rehearsal.services)
        rehearsal.resume()
        ledger.add(START_UP, ledger.watch.since(start))

        say("Timing a few steps of each stage. Nothing is written.")
        done = replace(rehearsal.position)
        rehearsal.rehearse()
        has_work_left = rehearsal.checkpoints_left or not world.on_main(folder.summary.is_file)
        if job.settings.has_teacher and has_work_left:
            _count_teacher_head(job, rehearsal, val, ledger)
        return {
            **describe_setup(job, evaluator, val),
            "decoder_trials": trials,
            "precision": str(evaluator.loader.decoder.pixels.dtype).removeprefix("torch."),
            "settings": asdict(job.settings),
            "epochs_done": done.epoch,
            "steps_done": done.step,
            "epochs_left": rehearsal.position.epoch - done.epoch,
            "steps_left": rehearsal.steps_left,
            "checkpoints_left": rehearsal.checkpoints_left,
            "checkpoint_bytes": rehearsal.checkpoint_bytes,
            "memory": _describe_memory(world),
            **_describe_time(ledger, world),
        }


def _checked_record(job: Job) -> dict[str, Any]:
    """Return a part of the record of the run that the job resumes, or nothing."""
    record = job.folder.check(job.settings, job.dataset)
    return {key: record[key] for key in _RECORDED if key in record}


def _count_teacher_head(job: Job, rehearsal: Rehearsal, val: np.ndarray, ledger: Ledger) -> None:
    """Enter what `publish_teacher` does: it fits a head, loads the teacher again, and scores the two on val."""
    with ledger.measuring("teacher's head"):
        if job.method.teacher_head() is None:
            return
    encoder = Encoder(str(job.settings.teacher), job.settings.teacher_size)
    with ledger.measuring(TEACHER):
        job.world.collect(lambda: encoder.backbone.features)
    rehearsal.services.stored_features(encoder, val[headline_samples(job.dataset, val)[0]])


def _describe_memory(world: World) -> dict[str, int]:
    """Return the peak bytes of the rank that needs the most, and the size of the smallest GPU."""
    memory = {"host": max(world.collect(lambda: peak_memory(torch.device("cpu"))))}
    if world.device.type == "cuda":
        memory["gpu"] = max(world.collect(lambda: peak_memory(world.device)))
        memory["gpu_capacity"] = min(world.collect(lambda: torch.cuda.mem_get_info(world.device)[1]))
    return memory


def _describe_time(ledger: Ledger, world: World) -> dict[str, Any]:
    entries = ledger.entries()
    stages = [{"stage": stage, "images": entry.images, **asdict(entry.time)} for stage, entry in entries.items()]
    total = sum((entry.time for entry in entries.values()), Duration())
    hours = total.seconds / 3600
    cores = sum(world.collect(usable_cores))
    cost = {"gpu_hours": hours * world.size} if world.device.type == "cuda" else {"core_hours": hours * cores}
    return {"stages": stages, **asdict(total), "cores": cores, **cost}
