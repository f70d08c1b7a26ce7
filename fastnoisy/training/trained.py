"""A run's networks with their saved weights."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastnoisy.distributed.world import World, join_world
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.features import Encoder, default_encoder
from fastnoisy.methods.base import Method
from fastnoisy.models.bayes_expert import upgrade_experts
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.urls import PathLike
from fastnoisy.training import checkpoints
from fastnoisy.training.building import build_evaluator, build_method, evaluator_for_pass
from fastnoisy.training.checkpoints import Position
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.run_state import EXTRAS
from fastnoisy.training.teaching import as_classifier


@dataclass(frozen=True)
class Trained:
    record: dict[str, Any]
    method: Method
    position: Position
    world: World

    @classmethod
    def load(cls, run: PathLike, checkpoint: str = "best") -> "Trained":
        """Load the run's `best` (on val) or `last` weights, or its `teacher` with a linear head."""
        folder = RunFolder(run)
        record = folder.read_record()
        files = {"best": folder.best, "last": folder.last, "teacher": folder.teacher}
        if checkpoint not in files:
            raise unknown("checkpoint", checkpoint, files)
        if checkpoint == "teacher" and not (record["teacher"] and folder.teacher.is_file()):
            raise FastnoisyError(f"{folder.path} has no teacher. Only a finished run of auto with a --teacher has.")
        if not files[checkpoint].is_file():
            raise FastnoisyError(f"{files[checkpoint]} does not exist. Let `fastnoisy train` finish an epoch first.")
        settings = replace(record["settings"], kernels="auto", workers=None)  # it may have trained on another machine
        world = join_world()
        architecture = record["architecture"]
        if checkpoint == "teacher":
            settings = as_classifier(settings)
            architecture = record["teacher"]
        method = build_method(settings, len(record["classes"]), world, pretrained=False, architecture=architecture)
        weights, position = checkpoints.read(files[checkpoint])
        network = method.module.state_dict() | method.extras.state_dict(prefix=EXTRAS)
        upgrade_experts(method.extras, weights, EXTRAS)
        checkpoints.check_fit(files[checkpoint], weights, network)
        method.extras.load_state_dict(checkpoints.section(EXTRAS, weights))
        method.module.load_state_dict({name: weights[name] for name in method.module.state_dict()})
        for parameter in method.module.head.parameters() if method.is_calibrated else ():
            parameter.data /= position.temperature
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


def named_encoder(
    dataset: Dataset, world: World, model: str | None, image_size: int | None, from_run: PathLike | None
) -> Encoder:
    """Return the encoder that a command's --model, --image-size and --from-run name."""
    if from_run is None:
        return default_encoder(dataset, world.device, model, image_size)
    if model or image_size:
        raise FastnoisyError("--from-run brings its own model and image size. Leave out --model and --image-size.")
    method = Trained.load(from_run).method
    backbone = method.module.backbone
    return Encoder(f"{method.settings.model} of the run {from_run}", backbone.image_size, backbone)
