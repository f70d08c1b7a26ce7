"""`--init`: starting from an earlier run, or from a file of weights."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.methods.base import Method
from fastnoisy.models.architecture import Architecture
from fastnoisy.models.classifier import Head
from fastnoisy.settings import Settings
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.ownership import peek_json
from fastnoisy.storage.urls import Place, locate
from fastnoisy.training import checkpoints
from fastnoisy.training.checkpoints import State
from fastnoisy.training.run_folder import FORMAT, RunFolder
from fastnoisy.training.scoring import Exam, own_dataset

_BACKBONE = "backbone.net."
_WRAPPERS = ("state_dict", "model_state_dict", "model")
"""The keys under which training scripts usually save their weights."""


@dataclass(frozen=True)
class WarmStart:
    path: Place
    weights: State
    run: RunFolder | None = None
    """Whose weights they are, also where one of its files was named."""
    record: dict[str, Any] | None = None
    """The run's, if it was named as a whole, and so brings its model and its classes."""

    @classmethod
    def read(cls, init: str) -> "WarmStart":
        """A run gives the weights that were best on val."""
        place = locate(init)
        if place.is_file():
            run = RunFolder(place.parent)
            is_in_run = peek_json(run.record).get("format") == FORMAT and place.name in run.output.owned()
            return cls(place, _read_file(place), run if is_in_run else None)
        if not place.is_dir():
            raise FastnoisyError(f"--init {init} does not exist. Name a run's folder, or a file of weights.")
        run = RunFolder(place)
        record = run.read_record()
        if not run.best.is_file():
            raise FastnoisyError(f"{run.best} does not exist. Let that run finish an epoch first.")
        return cls(run.best, checkpoints.read(run.best)[0], run, record)

    @property
    def architecture(self) -> Architecture | None:
        return self.record["architecture"] if self.record else None

    def fill_in(self, settings: Settings) -> Settings:
        """A run brings its model, and its image size unless that is set."""
        if self.record is None:
            return settings
        earlier = self.record["settings"]
        if settings.model not in (Settings.model, earlier.model):
            raise FastnoisyError(f"--init {settings.init} has the weights of {earlier.model}. Leave out --model.")
        return replace(settings, model=earlier.model, image_size=settings.image_size or earlier.image_size)

    def load_into(self, method: Method, classes: list[str]) -> None:
        network = method.module.backbone.net.state_dict()
        weights = _backbone_weights(self.weights, network)
        checkpoints.check_fit(self.path, weights, network)
        for backbone in method.module.backbones():
            backbone.net.load_state_dict(weights)
        head = method.module.head
        if self.record is not None and isinstance(head, Head) and "head.weight" in self.weights:
            kept = self._copy_rows(head, self.record["classes"], classes)
            method.module.knows_classes = kept == len(classes)
            say(f"Starting from {self.path}, which knows {kept} of the {len(classes)} classes.")

    def add_images(self, path: Path) -> None:
        """Add to a new run's list of images those that the earlier run trained on, so that no score counts them."""
        if self.run is None:
            return
        record = self.run.read_record()
        if self.run.seen(record):
            with local_copy(self.run.images) as earlier:
                _append_trained(path, earlier)
            return
        divided = Exam(self.run.path).division(own_dataset(self.run, record))
        if divided is None:
            raise FastnoisyError(
                f"{self.run.path} has no list of its images, and its data set has changed, so scores could count "
                f"images that it trained on. To start from it all the same, name a copy of {self.run.best}."
            )
        divided.write(earlier := path.with_name("earlier"))
        _append_trained(path, earlier)

    @torch.no_grad()
    def _copy_rows(self, head: Head, earlier: list[str], classes: list[str]) -> int:
        """Return how many classes keep their row. A new class starts as the mean of the earlier ones."""
        places = {name: number for number, name in enumerate(earlier)}
        kept = [number for number, name in enumerate(classes) if name in places]
        sources = [places[classes[number]] for number in kept]
        for name, parameter in head.named_parameters():
            saved = self.weights[f"head.{name}"].to(parameter.device)
            parameter[:] = saved.mean(0)
            parameter[kept] = saved[sources]
        return len(kept)


def _append_trained(path: Path, earlier: Path) -> None:
    own = path.rename(path.with_name("own"))
    trained = pq.read_table(own, columns=["digest"], filters=pc.field("trained"))["digest"]
    with pq.ParquetWriter(path, pq.read_schema(own), compression="zstd", write_page_checksum=True) as writer:
        for batch in pq.ParquetFile(own).iter_batches():
            writer.write_batch(batch)
        is_new = pc.field("trained") & ~pc.field("digest").isin(trained)
        for batch in ds.dataset(earlier, format="parquet").to_batches(filter=is_new):
            if len(batch):
                writer.write_batch(batch)


def _read_file(path: Place) -> State:
    with local_copy(path) as local:
        try:
            content = _load(local)
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
            raise FastnoisyError(
                f"{path} is neither safetensors nor a .pth of weights alone. A pickled model could run code, so it is "
                "not loaded. Save it with torch.save(model.state_dict(), FILE)."
            ) from error
    for wrapper in _WRAPPERS:
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    if not isinstance(content, dict):
        raise FastnoisyError(f"{path} has no named tensors. Save it with torch.save(model.state_dict(), FILE).")
    return {str(name): value for name, value in content.items() if isinstance(value, torch.Tensor)}


def _load(path: Path) -> Any:
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)


def _backbone_weights(saved: State, network: State) -> State:
    """Return the network's tensors, from under the prefix that has most of them, such as DDP's "module."."""
    first = next(iter(network))
    prefixes = [_BACKBONE, *(name.removesuffix(first) for name in saved if name.endswith(first))]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + name in saved for name in network))
    counters = {name: tensor for name, tensor in network.items() if name.endswith("num_batches_tracked")}
    return counters | {name: saved[prefix + name] for name in network if prefix + name in saved}
