"""A run's folder, and the record that says what the run is."""

import re
import secrets
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastnoisy.errors import FastnoisyError
from fastnoisy.models.architecture import Architecture
from fastnoisy.settings import NO_TEACHER, Settings, defining, flatten, validate
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.files import entries, read_json, write_json
from fastnoisy.storage.ownership import Output, peek, peek_json
from fastnoisy.storage.urls import PathLike, Place, locate
from fastnoisy.training.image_list import ImageListWriter
from fastnoisy.training.seen import Divided, Recorded, grouping_of
from fastnoisy.training.splits import Splits

FORMAT = "fastnoisy-run"
FORMAT_VERSION = 3
_LAST_WITHOUT_IMAGES = 2
"""A run that began at this format version or before stays at it, and keeps its division of the data."""
_ARCHITECTURES = ("architecture", "teacher")
"""The keys of the student's and the teacher's."""
_CHECKPOINT = re.compile(r"checkpoint(-\d+)?\.safetensors")
"""Format version 1 has one checkpoint, with no number."""
ATTACHMENT = re.compile(r"state-[a-z0-9-]*-[0-9a-f]{32}\.safetensors")
ATTACHMENT_MARK = "fastnoisy-attachment"
"""A key in the metadata of each."""


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = locate(path)
        self.record = self.path / "run.json"
        self.last = self.path / "model.safetensors"
        self.best = self.path / "best.safetensors"
        self.teacher = self.path / "teacher.safetensors"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.images = self.path / "images.parquet"
        self.image_list = ImageListWriter(self.images)
        self.output = Output(self.path, "train", self._recognise)

    def _fixed_names(self) -> list[str]:
        return [path.name for path in (self.record, self.last, self.best, self.teacher, self.metrics, self.summary)]

    def _recognise(self, folder: Place) -> list[str]:
        """Name the files of a run that has no record of them."""
        if (record := peek_json(self.record)).get("format") != FORMAT:
            return []
        named = filter(_CHECKPOINT.fullmatch, entries(folder))
        saved = [name for name in named if b'"position"' in peek(folder / name)]
        attached = filter(ATTACHMENT.fullmatch, entries(folder))
        saved += [name for name in attached if ATTACHMENT_MARK.encode() in peek(folder / name)]
        return [*self._fixed_names(), *saved, *([self.images.name] if self.seen(record) else [])]

    def checkpoint(self, step: int) -> Place:
        return self.path / f"checkpoint-{step:09d}.safetensors"

    def checkpoints(self) -> list[Place]:
        """Return them from the oldest to the newest."""
        names = filter(_CHECKPOINT.fullmatch, entries(self.path).keys() & self.output.owned())
        return [self.path / name for name in sorted(names, key=lambda name: (len(name), name))]

    def attachments(self) -> set[str]:
        """Return the names of the files that hold the checkpoints' lasting parts."""
        return set(filter(ATTACHMENT.fullmatch, entries(self.path).keys() & self.output.owned()))

    def read_record(self) -> dict[str, Any]:
        """Return run.json, with its settings as Settings, and its architectures as Architecture or None."""
        if not self.record.is_file():
            raise FastnoisyError(f"There is no run at {self.path}. Make one with `fastnoisy train DATA RUN`.")
        record = read_json(self.record)
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise FastnoisyError(f"{self.record} was not written by fastnoisy. Choose another folder.")
        if record["format_version"] > FORMAT_VERSION:
            raise FastnoisyError(f"{self.path} was written by a newer release. Upgrade fastnoisy.")
        if record["format_version"] == 1:
            record["settings"] |= {"order": "global", "label_version": 0}
        settings = validate(Settings, {"teacher": NO_TEACHER} | record["settings"])  # there was none before version 3
        architectures = {key: Architecture(**record[key]) if key in record else None for key in _ARCHITECTURES}
        return record | architectures | {"settings": settings}

    def seen(self, record: dict[str, Any]) -> Recorded | None:
        """Return the run's list of its images, if its format has one."""
        return Recorded(self.images, record["grouping"]) if record["format_version"] > _LAST_WITHOUT_IMAGES else None

    def check(self, settings: Settings, dataset: Dataset) -> dict[str, Any]:
        """Fail unless this run may start or go on in the folder. Return the record of the run to resume, or {}."""
        earlier = self.read_record() if self.record.is_file() else {}
        if self.checkpoints():
            self._refuse_changes(earlier or self.read_record(), settings, dataset)  # a missing record is refused
        else:
            earlier = {}  # a run that died before its first checkpoint has nothing to lose, and may start afresh
            for path in (self.last, self.best):
                if path.is_file():
                    raise FastnoisyError(f"{path} exists, with no checkpoint to resume from. Choose another folder.")
        if earlier and settings.init is not None and not self.images.is_file():
            raise FastnoisyError(
                f"{self.images} is missing, and it listed the images of {settings.init} too. Restore it from a copy."
            )
        self.output.check_claim(self._fixed_names())
        return earlier

    def claim(
        self,
        settings: Settings,
        architecture: Architecture,
        dataset: Dataset,
        splits: Splits,
        add_inherited: Callable[[Path], None] | None,
    ) -> dict[str, Any]:
        """Record a new run, or make sure that the one in the folder is this one. Return the record.

        `add_inherited` adds to the run's list of images those that its first weights were trained on. A new run
        with no --init is left with no list, for `image_list` to write beside its first steps.
        """
        earlier = self.check(settings, dataset)
        version = max(earlier.get("format_version", FORMAT_VERSION), _LAST_WITHOUT_IMAGES)
        self.output.sweep()
        self.output.claim(self._fixed_names())
        if not earlier and settings.init is None:
            self.output.claim([self.images.name])
            self.images.unlink(missing_ok=True)  # an earlier attempt's, perhaps on other data
        elif version > _LAST_WITHOUT_IMAGES and not (earlier and self.images.is_file()):
            with self.output.adding(self.images.name) as path:
                Divided(dataset, splits).write(path)
                if add_inherited is not None:
                    add_inherited(path)
        record = {
            "format": FORMAT,
            "format_version": version,
            "id": earlier.get("id") or secrets.token_hex(8),
            "data": str(dataset.folder.resolve()),
            "fingerprint": dataset.fingerprint(),
            "grouping": grouping_of(dataset) if settings.init is None else None,
            "samples": len(dataset),
            "classes": dataset.classes,
            "settings": asdict(settings),
            "architecture": asdict(architecture),
            "decoder_trials": earlier.get("decoder_trials", {}),
        }
        if earlier.get("teacher"):
            record["teacher"] = asdict(earlier["teacher"])
        write_json(self.record, record)
        if self.summary.is_file() and peek_json(self.summary).get("epochs", 0) < settings.epochs:
            self.summary.unlink()  # it was given more epochs, so it is unfinished again
        return record

    def _refuse_changes(self, record: dict[str, Any], settings: Settings, dataset: Dataset) -> None:
        before = flatten(asdict(record["settings"]))
        now = defining(settings)
        if self.summary.is_file() and now["epochs"] > before["epochs"]:
            del now["epochs"]
        changes = [
            f"{name} was {before[name]!r} and is now {value!r}" for name, value in now.items() if before[name] != value
        ]
        if dataset.fingerprint() != record["fingerprint"]:
            changes.append(f"the images or labels in {dataset.folder} are not those that it started on")
            counts = {
                "samples": (record.get("samples"), len(dataset)),
                "classes": (len(record["classes"]), len(dataset.classes)),
            }
            changes += [
                f"it had {old} {name} and has {new}" for name, (old, new) in counts.items() if old not in (None, new)
            ]
        if changes:
            raise FastnoisyError(
                f"{self.path} holds another run: {'; '.join(changes)}. "
                "Repeat its command to resume it, or choose another folder."
            )
