"""A backbone's features of a data set, computed once. They are kept in parts, so a stopped job loses little."""

import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from fastnoisy.console import progress_bar
from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.methods.base import Method
from fastnoisy.settings import AuditSettings, Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.files import atomic, entries
from fastnoisy.storage.urls import Place
from fastnoisy.training.checkpoints import checksum
from fastnoisy.training.hardware import keep_freed_memory
from fastnoisy.training.trained import Trained, build_method, evaluator_for_pass

DEFAULT_MODEL = "vit_small_patch14_dinov2.lvd142m"
_DEFAULT_SIZE = 224
_PART = 8192
"""Consecutive ids, so that neither a label version nor an append moves a sample to another part."""


@dataclass(frozen=True)
class Features:
    dataset: Dataset
    folder: Place
    settings: AuditSettings
    world: World

    @cached_property
    def _trained(self) -> Trained | None:
        return None if self.settings.from_run is None else Trained.load(self.settings.from_run)

    @property
    def description(self) -> str:
        if self._trained:
            return f"{self._trained.method.settings.model} of the run {self.settings.from_run}"
        return self.settings.model or DEFAULT_MODEL

    @cached_property
    def _size(self) -> int | None:
        if self._trained:
            return self._trained.position.image_size
        return self.settings.image_size or (_DEFAULT_SIZE if "dinov2" in self.description else None)

    @cached_property
    def _names(self) -> list[str]:
        """Name each part by all that decides it: the network, the size and the images."""
        is_fixed = not self._trained and ":" not in self.description  # a run or a folder can change under its name
        network = self.description if is_fixed else checksum(self._method.module.backbone.state_dict())
        names, shards = [], self.dataset.manifest["shards"]
        for start in range(0, len(self.dataset), _PART):
            own = self.dataset.shard[start : start + _PART]
            images = start, len(own), [shard["sha256"] for shard in shards[own[0] : int(own[-1]) + 1]]
            names.append(f"{hashlib.sha256(repr((network, self._size, images)).encode()).hexdigest()[:32]}.npy")
        return names

    @cached_property
    def _method(self) -> Method:
        if self._trained:
            return self._trained.method
        batch_size = 256 if self.world.device.type == "cuda" else 32
        settings = Settings(
            method="ce", model=self.description, image_size=self._size, eval_crop=1, batch_size=batch_size
        )
        return build_method(settings, 2, self.world, pretrained=True)

    def compute(self, ids: np.ndarray) -> None:
        """Make sure that the parts with these ids exist. Every rank makes this call, and takes parts of its own."""
        parts = np.unique(ids // _PART).tolist()

        def find_missing() -> list[int]:
            self.folder.mkdir(parents=True, exist_ok=True)
            present = entries(self.folder)
            return [part for part in parts if self._names[part] not in present]

        own = np.array_split(self.world.on_main(find_missing), self.world.size)[self.world.rank].tolist()

        def work() -> None:
            keep_freed_memory()
            size = self._size or self._method.module.backbone.image_size
            own_ids = self._train[np.isin(self._train // _PART, own)]
            alone = replace(self.world, rank=0, size=1)
            evaluator = evaluator_for_pass(self._method, self.dataset, own_ids, size, alone)
            with progress_bar() as bar:
                task = bar.add_task("Features", total=len(own) * _PART, note="")
                for part in own:
                    wanted = np.arange(part * _PART, min((part + 1) * _PART, len(self.dataset)))
                    rows = np.zeros((len(wanted), self._method.module.backbone.features), np.float16)
                    in_train = np.intersect1d(wanted, self._train)
                    for block in np.array_split(in_train, len(in_train) // 1024 + 1):
                        values = evaluator.features(block, size)
                        rows[block - wanted[0]] = values.clamp(-6e4, 6e4).half().cpu().numpy()
                        bar.advance(task, len(block) * _PART / len(in_train))
                    with atomic(self.folder / self._names[part]) as temporary, temporary.open("wb") as file:
                        np.save(file, rows)

        self.world.collect(work if own else lambda: None)

    @cached_property
    def _train(self) -> np.ndarray:
        """With the samples that a label version has dropped, since that can be undone."""
        return np.flatnonzero(self.dataset.column("split") == 0)

    def parts(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Yield the sorted ids with their features, a part at a time."""
        for own in np.split(ids, np.flatnonzero(np.diff(ids // _PART)) + 1):
            path = self.folder / self._names[own[0] // _PART]
            try:
                rows = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)[own % _PART]
            except FileNotFoundError:
                raise FastnoisyError(f"Rank 0 cannot see {path}. Put OUT on shared storage, or at a URL.") from None
            except (ValueError, EOFError):
                raise FastnoisyError(f"{path} is damaged. Delete it, and it is computed again.") from None
            yield own, torch.from_numpy(rows).to(self.world.device)
