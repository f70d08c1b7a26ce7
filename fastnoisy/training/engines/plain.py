"""Plain PyTorch, with DDP on several ranks."""

import warnings
from contextlib import nullcontext

from torch.nn.parallel import DistributedDataParallel

from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch
from fastnoisy.models.classifier import Classifier
from fastnoisy.settings import Settings
from fastnoisy.training.engines.base import Engine, LossOf, State
from fastnoisy.training.optimization import read_moments, write_moments


class TorchEngine(Engine):
    name = "torch"

    def __init__(self, module: Classifier, settings: Settings, world: World) -> None:
        super().__init__(module, settings, world)
        self._ddp = None
        if world.size > 1:
            # Torch 2.14 deprecates broadcast_buffers for an argument that older releases lack.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._ddp = DistributedDataParallel(module, broadcast_buffers=False, gradient_as_bucket_view=True)

    def train_pass(self, batch: Batch, loss_of: LossOf, *, ends_step: bool) -> None:
        with nullcontext() if ends_step or self._ddp is None else self._ddp.no_sync():
            loss_of((self._ddp or self.module)(batch)).backward()
        if ends_step:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def weights(self) -> State:
        return self.module.state_dict()

    def load_weights(self, weights: State) -> None:
        self.module.load_state_dict(weights)

    def moments(self) -> State:
        return read_moments(self.optimizer, self.module)

    def load_moments(self, moments: State, step: int) -> None:
        write_moments(self.optimizer, self.module, moments, step)
