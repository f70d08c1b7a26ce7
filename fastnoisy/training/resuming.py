"""What a run that resumes takes from its record."""

import shlex
from dataclasses import asdict, dataclass
from typing import Any

from fastnoisy.console import say
from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.models.architecture import Architecture
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.versions import read_history
from fastnoisy.training.run_folder import RunFolder

_CHOSEN_ONCE = ("label_version", "batch_size", "teacher", "teacher_size", "init")
"""A correction made meanwhile, or other hardware, must not end a run."""


@dataclass(frozen=True)
class EarlierRun:
    format_version: int
    choices: dict[str, Any]
    """What it chose, when it began, for the settings that are unset now."""
    architecture: Architecture | None
    """None if its format has none, or if another model is asked for now."""


def read_earlier_run(folder: RunFolder, settings: Settings, world: World) -> EarlierRun | None:
    """Return None if the folder has no checkpoint. Rank 0 reads for all."""

    def read() -> dict[str, Any] | None:
        if not folder.checkpoints():
            return None
        record = folder.read_record()
        choices = _earlier_choices(record["settings"], settings)
        is_same_model = record["settings"].model == choices.get("model", settings.model)
        return asdict(EarlierRun(record["format_version"], choices, record["architecture"] if is_same_model else None))

    if (fields := world.on_main(read)) is None:
        return None
    architecture = Architecture(**fields["architecture"]) if fields["architecture"] else None
    return EarlierRun(fields["format_version"], fields["choices"], architecture)


def _earlier_choices(earlier: Settings, now: Settings) -> dict[str, Any]:
    names = [name for name in _CHOSEN_ONCE if getattr(now, name) is None]
    if earlier.init is not None:  # it may have taken these from a run that is gone
        names += [name for name in ("model", "image_size") if getattr(now, name) == getattr(Settings, name)]
    return {name: getattr(earlier, name) for name in names}


def check_newer_labels(folder: RunFolder, dataset: Dataset) -> None:
    """A run stays on its labels. So a finished one cannot do what is asked of it after a review."""
    if (current := read_history(dataset.folder)["current"]) == dataset.label_version:
        return
    advice = (
        f"To train on the current version, {current}, name a new folder: "
        f"`fastnoisy train {shlex.quote(str(dataset.folder))} NEW_RUN`, with the same flags."
    )
    if folder.summary.is_file():
        raise FastnoisyError(f"{folder.path} has finished on label version {dataset.label_version}. {advice}")
    say(f"{folder.path} goes on with label version {dataset.label_version}. {advice}")
