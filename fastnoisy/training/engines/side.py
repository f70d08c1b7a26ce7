"""A small model beside the engine's, with its own optimizer and a whole copy on each rank."""

import torch
from torch import nn

from fastnoisy.distributed.world import World
from fastnoisy.training.engines.base import State
from fastnoisy.training.engines.guard import Guard
from fastnoisy.training.optimization import read_moments, trainable, write_moments


class ReplicatedModel:
    def __init__(self, module: nn.Module, lr: float, world: World) -> None:
        self._module = module
        self._world = world
        self._parameters = list(trainable(module).values())
        self.optimizer = torch.optim.Adam(self._parameters, lr, fused=True)
        self.guard = Guard(self.optimizer, world)

    def step(self, loss: torch.Tensor) -> None:
        self.guard.watch(loss)
        gradients = torch.autograd.grad(loss, self._parameters)
        self._world.average(gradients)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()
        self.optimizer.step()

    def state(self) -> State:
        steps = int(self.optimizer.state.get(self._parameters[0], {}).get("step", 0))
        moments = read_moments(self.optimizer, self._module) if steps else {}
        return moments | {"steps": torch.tensor(steps)}

    def load_state(self, state: State) -> None:
        if steps := int(state["steps"]):
            write_moments(self.optimizer, self._module, state, steps)
