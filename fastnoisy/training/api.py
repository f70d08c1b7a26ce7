"""`fastnoisy train`: planning a job, and then running it or estimating its cost."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from fastnoisy.distributed.world import join_world
from fastnoisy.loading.choice import CPU_DECODER
from fastnoisy.loading.crashes import watched
from fastnoisy.loading.trials import Trials
from fastnoisy.models.own_modules import register_model
from fastnoisy.settings import resolve
from fastnoisy.storage.files import write_json
from fastnoisy.storage.locks import exclusive_for_ranks
from fastnoisy.storage.urls import PathLike
from fastnoisy.training.decoder_choice import choose_for_run
from fastnoisy.training.dry_run import estimate
from fastnoisy.training.job import Job, plan_job
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.seen import Divided
from fastnoisy.training.summary import announce, describe_progress, describe_setup
from fastnoisy.training.teaching import publish_teacher
from fastnoisy.training.trainer import Trainer


def train(
    data: PathLike, run: PathLike, *, recipe: PathLike | None = None, dry_run: bool = False, **options: Any
) -> dict[str, Any]:
    """Train on the data set `data`, or resume, in the folder `run`. Return the run's summary.

    The options are the fields of `fastnoisy.settings.Settings`, and override the recipe. `model` may also be an
    `nn.Module` from images to features, of which a copy is trained. Under torchrun, every rank makes this call.

    With `dry_run`, time a few steps and write nothing. Return the choices, the memory and the estimated time instead.
    """
    settings = resolve(recipe, _as_settings(options))
    folder = RunFolder(run)
    world = join_world()
    if dry_run:
        return estimate(data, folder, settings, world)
    job = plan_job(data, folder, settings, world)
    with exclusive_for_ranks(folder.path, world.on_main) as check_hold:
        return _run(job, check_hold)


def _as_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Turn the objects that Python callers may pass into the names that a run records."""
    named = dict(options)
    if isinstance(named.get("model"), torch.nn.Module):
        named["model"] = register_model(named["model"])
    if named.get("init") is not None:
        named["init"] = str(named["init"])
    return named


def _run(job: Job, check_hold: Callable[[], None]) -> dict[str, Any]:
    """Train in a folder whose lock is held."""
    record = _claim(job)
    job.check_label_version()
    divided = Divided(job.dataset, job.splits)
    seen = job.folder.seen(record)
    val = job.val_without_leaks(divided if seen and job.settings.init is None else seen)
    decoder, trials = _choose_decoder(job, record)
    may_crash = job.settings.loader == "auto" and decoder != CPU_DECODER
    watch = watched(record["id"], job.world.rank, decoder) if may_crash else nullcontext()
    lacks_list = job.world.is_main and seen and not job.folder.images.is_file()
    listing = job.folder.image_list.writing(divided, check_hold) if lacks_list else nullcontext()

    with watch, listing, job.started(decoder) as (evaluator, engine):
        announce(describe_setup(job, evaluator, val), job.settings, job.dataset)
        trainer = Trainer(evaluator, engine, val, job.folder, check_hold)
        job.method.prepare(job.labels, trainer.services)
        position = trainer.run()

        # The setup is described again, because a decoder or a graph that failed has been replaced.
        summary = describe_progress(position) | describe_setup(job, evaluator, val) | {"decoder_trials": trials}
        if teacher := publish_teacher(evaluator, val, job.folder):
            summary["teacher"] = teacher | {"is_better": teacher["val_accuracy"] > position.best_val_accuracy}
        job.world.on_main(lambda: write_json(job.folder.summary, summary))
    return summary


def _claim(job: Job) -> dict[str, Any]:
    """Write run.json, or make sure that the one in the folder is this job's. Return it."""
    architecture = job.method.module.backbone.architecture
    add_inherited = job.warm_start.add_images if job.warm_start else None
    return job.world.on_main(
        lambda: job.folder.claim(job.settings, architecture, job.dataset, job.splits, add_inherited)
    )


def _choose_decoder(job: Job, record: dict[str, Any]) -> tuple[str, Trials]:
    """Record any new trials, so that a resumed run need not repeat them."""
    decoder, trials = choose_for_run(job.settings, job.dataset, job.used_ids, job.cached, record, job.world)
    if trials != record["decoder_trials"]:
        job.world.on_main(lambda: write_json(job.folder.record, record | {"decoder_trials": trials}))
    return decoder, trials
