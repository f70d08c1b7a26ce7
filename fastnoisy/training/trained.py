"""Building a method's networks: afresh, or with the weights of a run."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastnoisy.distributed.world import World, join_world
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.loader import Loader, choose_decoder
from fastnoisy.loading.order import evaluation_plans
from fastnoisy.methods import find_method
from fastnoisy.methods.base import Method
from fastnoisy.models.backbone import Backbone
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.urls import PathLike
from fastnoisy.training import checkpoints
from fastnoisy.training.checkpoints import Position
from fastnoisy.training.decoder_choice import CPU_DECODER, choose_for_pass
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.hardware import compute_dtype
from fastnoisy.training.optimization import with_default_rates
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.run_state import EXTRAS
from fastnoisy.training.sizing import default_batch_size


def build_method(settings: Settings, classes: int, world: World, *, pretrained: bool, samples: int = 0) -> Method:
    """Build the networks, and fill in the settings that depend on them. An unset batch size suits `samples`."""
    backbone = Backbone(settings.model, pretrained=pretrained, image_size=settings.image_size, dropout=settings.dropout)
    if settings.progressive and backbone.has_fixed_size:
        raise FastnoisyError(f"{settings.model} takes images of one size only. Leave out --progressive.")
    if settings.batch_size is None:
        batch_size = default_batch_size(backbone.to(world.device), settings, world, samples)
        settings = replace(settings, batch_size=batch_size)
    settings = replace(with_default_rates(settings, backbone), image_size=backbone.image_size)
    method = find_method(settings.method)(settings, backbone, classes)
    method.module.to(world.device)
    method.extras.to(world.device)
    return method


def pixels_of(method: Method, world: World) -> Pixels:
    backbone, dtype = method.module.backbone, compute_dtype(method.settings.precision, world.device)
    return Pixels(backbone.mean, backbone.std, dtype, world.device)


def build_evaluator(method: Method, dataset: Dataset, world: World, decoder: str = CPU_DECODER) -> Evaluator:
    kind = choose_decoder(decoder, world.device)
    loader = Loader(dataset, pixels_of(method, world), kind, method.settings.workers)
    return Evaluator(method, dataset, loader, world)


def evaluator_for_pass(method: Method, dataset: Dataset, ids: np.ndarray, size: int, world: World) -> Evaluator:
    """Return an evaluator whose decoder suits one pass over `ids`."""
    plans = evaluation_plans(dataset, ids, method.settings, size, world)
    decoder = choose_for_pass(dataset, plans, len(ids) // world.size, world.device)
    return build_evaluator(method, dataset, world, decoder)


@dataclass(frozen=True)
class Trained:
    record: dict[str, Any]
    method: Method
    position: Position
    world: World

    @classmethod
    def load(cls, run: PathLike, checkpoint: str = "best") -> "Trained":
        """Load the run's `best` (on val) or `last` weights."""
        folder = RunFolder(run)
        record, files = folder.read_record(), {"best": folder.best, "last": folder.last}
        if checkpoint not in files:
            raise unknown("checkpoint", checkpoint, files)
        if not files[checkpoint].is_file():
            raise FastnoisyError(f"{files[checkpoint]} does not exist. Let `fastnoisy train` finish an epoch first.")
        settings = replace(record["settings"], kernels="auto", workers=None)  # it may have trained on another machine
        world = join_world()
        method = build_method(settings, len(record["classes"]), world, pretrained=False)
        weights, position = checkpoints.read(files[checkpoint])
        network = method.module.state_dict() | method.extras.state_dict(prefix=EXTRAS)
        checkpoints.check_fit(files[checkpoint], weights, network)
        method.extras.load_state_dict(checkpoints.section(EXTRAS, weights))
        method.module.load_state_dict({name: weights[name] for name in method.module.state_dict()})
        method.module.eval()
        return cls(record, method, position, world)

    @property
    def classes(self) -> list[str]:
        return self.record["classes"]

    def evaluator(self, dataset: Dataset, ids: np.ndarray | None = None) -> Evaluator:
        """With `ids`, a long pass over them gets a GPU's decoder."""
        if ids is None:
            return build_evaluator(self.method, dataset, self.world)
        return evaluator_for_pass(self.method, dataset, ids, self.position.image_size, self.world)
