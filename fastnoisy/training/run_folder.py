"""A run's folder, and the record that says what the run is."""

import re
import secrets
from dataclasses import asdict
from typing import Any

from fastnoisy.errors import FastnoisyError
from fastnoisy.files import entries, read_json, write_json
from fastnoisy.settings import Settings, defining, flatten, validate
from fastnoisy.shards.dataset import Dataset
from fastnoisy.urls import PathLike, Place, locate

FORMAT = "fastnoisy-run"
FORMAT_VERSION = 2
_CHECKPOINT = re.compile(r"checkpoint(-\d+)?\.safetensors")
"""Format version 1 has one checkpoint, with no number."""
_SCRAP = re.compile(r"\..+\.tmp|\.tmp\w{6}")
"""What a killed write leaves: ours, and safetensors'."""


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = locate(path)
        self.record = self.path / "run.json"
        self.last = self.path / "model.safetensors"
        self.best = self.path / "best.safetensors"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"

    def checkpoint(self, step: int) -> Place:
        return self.path / f"checkpoint-{step:09d}.safetensors"

    def checkpoints(self) -> list[Place]:
        """Return them from the oldest to the newest."""
        names = filter(_CHECKPOINT.fullmatch, entries(self.path))
        return [self.path / name for name in sorted(names, key=lambda name: (len(name), name))]

    def read_record(self) -> dict[str, Any]:
        """Return run.json, with its settings as Settings."""
        if not self.record.is_file():
            raise FastnoisyError(f"There is no run at {self.path}. Make one with `fastnoisy train DATA RUN`.")
        record = read_json(self.record)
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise FastnoisyError(f"{self.record} was not written by fastnoisy. Choose another folder.")
        if record["format_version"] > FORMAT_VERSION:
            raise FastnoisyError(f"{self.path} was written by a newer release. Upgrade fastnoisy.")
        if record["format_version"] == 1:
            record["settings"] |= {"order": "global", "label_version": 0}
        return record | {"settings": validate(Settings, record["settings"])}

    def claim(self, settings: Settings, dataset: Dataset) -> dict[str, Any]:
        """Record a new run, or make sure that the one in the folder is this one. Return the record."""
        fingerprint = dataset.fingerprint()
        earlier: dict[str, Any] = {}
        if self.checkpoints():
            earlier = self.read_record()
            self._refuse_changes(earlier, settings, fingerprint, dataset)
        else:
            # A run that died before its first checkpoint has nothing to lose, and may start again with other settings.
            ours = self.record.is_file() and self.read_record()
            for path in (self.last, self.best) if ours else (self.last, self.best, self.metrics, self.summary):
                if path.is_file():
                    raise FastnoisyError(f"{path} exists, with no checkpoint to resume from. Choose another folder.")
        record = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "id": earlier.get("id") or secrets.token_hex(8),
            "data": str(dataset.folder.resolve()),
            "fingerprint": fingerprint,
            "samples": len(dataset),
            "classes": dataset.classes,
            "settings": asdict(settings),
            "decoder_trials": earlier.get("decoder_trials", {}),
        }
        write_json(self.record, record)
        for name in filter(_SCRAP.fullmatch, entries(self.path)):
            (self.path / name).unlink()
        return record

    def _refuse_changes(self, record: dict[str, Any], settings: Settings, fingerprint: str, dataset: Dataset) -> None:
        before, now = flatten(asdict(record["settings"])), defining(settings)
        changes = [
            f"{name} was {before[name]!r} and is now {value!r}" for name, value in now.items() if before[name] != value
        ]
        if fingerprint != record["fingerprint"]:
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
