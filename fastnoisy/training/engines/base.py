"""What the loop needs of an engine. Weights and moments go in and out whole and by name, on every rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

import torch

from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch
from fastnoisy.models.classifier import Classifier
from fastnoisy.settings import Settings
from fastnoisy.training.engines.guard import Guard
from fastnoisy.training.optimization import build_optimizer

State = Mapping[str, torch.Tensor]
LossOf = Callable[[tuple[torch.Tensor, ...]], torch.Tensor]


class Engine(ABC):
    name: ClassVar[str]

    def __init__(self, module: Classifier, settings: Settings, world: World) -> None:
        self.module = module
        self.settings = settings
        self.world = world
        self.optimizer = build_optimizer(module, settings)
        self.guard = Guard(self.optimizer, world)

    def set_rate(self, factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor

    @abstractmethod
    def train_pass(self, batch: Batch, loss_of: LossOf, *, ends_step: bool) -> None:
        """Add the gradient of `loss_of(module(batch))`. At a step's end, average over the ranks and update."""

    @abstractmethod
    def weights(self) -> State: ...

    @abstractmethod
    def load_weights(self, weights: State) -> None: ...

    @abstractmethod
    def moments(self) -> State: ...

    @abstractmethod
    def load_moments(self, moments: State, step: int) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Let go of hooks and buffers."""
