"""The whole step as one CUDA graph, for networks so small that Python cannot launch their kernels fast enough.

A method may change anything between epochs, so each epoch has its own graph. Its first step runs eagerly and is then
captured. Its second runs both ways from the same state, on a new batch, rate and seed. If they agree, the rest replay.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from fastnoisy.console import say
from fastnoisy.loading.batches import Batch
from fastnoisy.methods.base import Method
from fastnoisy.training.capture import NotReplayableError, capture
from fastnoisy.training.engines.base import Engine
from fastnoisy.training.engines.side import ReplicatedModel
from fastnoisy.training.metrics import LossMeter
from fastnoisy.training.step import Step

_TOLERANCE = 0.02
"""Of the difference between the two ways, as a share of what the step changed. cuDNN's sums have no fixed order."""

Groups = dict[str, list[torch.Tensor]]


class ReplayedStep(Step):
    def __init__(
        self, method: Method, engine: Engine, meter: LossMeter, side_models: Mapping[str, ReplicatedModel]
    ) -> None:
        super().__init__(method, engine, meter)
        self._side_models = side_models
        self._device = engine.world.device
        self._replay: Callable[[], None] | None = None
        self._is_checked = False
        self._inputs: list[Batch] = []
        self._rates: list[torch.Tensor] = []

    def start_epoch(self) -> None:
        self._replay = None
        self._is_checked = False

    def take(self, batches: Iterator[Batch]) -> None:
        if not self.method.acceleration.replayed:
            super().take(batches)
            return
        passes = [next(batches) for _ in range(self.method.settings.accumulation)]
        if self._replay is None or _shape(passes[0]) != _shape(self._inputs[0]):
            self.start_epoch()
            super().take(iter(passes))  # compiles the kernels, and gives the optimizers their moments
            try:
                self._capture(passes)
            except Exception as error:  # CUDA, cuDNN, Triton and the model each have their own types
                self._fall_back(error)
        elif self._is_checked:
            self._run(passes)
        elif not self._check(passes):
            super().take(iter(passes))

    def _capture(self, passes: list[Batch]) -> None:
        self._inputs = [replace(b, **{name: x.clone() for name, x in _tensors(b).items()}) for b in passes]
        self._rates = [torch.zeros((), device=self._device) for _ in self.engine.optimizer.param_groups]
        with self._capturable_optimizers():
            self._replay = capture(lambda: Step.take(self, iter(self._inputs)), self._device)

    @contextmanager
    def _capturable_optimizers(self) -> Iterator[None]:
        """Have the graph read the rates from tensors. Eager steps keep their floats."""
        groups = [group for owner in self._owners() for group in owner.optimizer.param_groups]
        before = [dict(group) for group in groups]
        for group in groups:
            group["capturable"] = True
        for group, rate in zip(self.engine.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
        try:
            yield
        finally:
            for group, values in zip(groups, before, strict=True):
                group.clear()
                group.update(values)

    def _run(self, passes: list[Batch]) -> None:
        assert self._replay is not None
        for held, batch in zip(self._inputs, passes, strict=True):
            for name, tensor in _tensors(batch).items():
                getattr(held, name).copy_(tensor)
        for group, rate in zip(self.engine.optimizer.param_groups, self._rates, strict=True):
            rate.fill_(group["lr"])
        self._replay()

    def _check(self, passes: list[Batch]) -> bool:
        """Take the step both ways, and keep the eager one. On a failure, return False with the step not taken."""
        live = self._changing()
        before = _copied(live)
        generators = [self._device] if self._device.type == "cuda" else []
        try:
            with torch.random.fork_rng(generators):
                self._run(passes)
                replayed = _copied(live)
            _restore(live, before)
            with torch.random.fork_rng(generators):
                super().take(iter(passes))
            for kind in live:
                if not _distance(replayed[kind], live[kind]) <= _TOLERANCE * _distance(before[kind], live[kind]):
                    raise NotReplayableError(f"its {kind} differ from the eager step's")
        except Exception as error:  # such as too little memory for both ways
            self._fall_back(error)
            _restore(live, before)
            return False
        self._is_checked = True
        return True

    def _owners(self) -> list[Engine | ReplicatedModel]:
        return [self.engine, *self._side_models.values()]

    def _changing(self) -> Groups:
        """Return all that a step may change, in groups of like size, so that large numbers hide no small ones."""
        method = self.method
        groups: Groups = {"losses": [self.meter.sums], "guards": [owner.guard.broken for owner in self._owners()]}
        for name, module in (("network", method.module), ("side networks", method.extras), ("method", method.state)):
            groups[f"weights of the {name}"] = [parameter.detach() for parameter in module.parameters()]
            for buffer in (buffer for buffer in module.buffers() if buffer.device == self._device):
                groups.setdefault(f"{buffer.dtype} buffers of the {name}", []).append(buffer)
        for owner in self._owners():
            for state in owner.optimizer.state.values():
                for name, moment in state.items():
                    groups.setdefault(f"optimizers' {name} values", []).append(moment)
        return {kind: tensors for kind, tensors in groups.items() if tensors}

    def _fall_back(self, error: Exception) -> None:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        say(f"The step cannot be replayed from one CUDA graph: {reason}. Going on without that graph.")
        self._replay = None
        self._inputs = []
        self.engine.optimizer.zero_grad()
        self.method.acceleration.replayed = False
        for backbone in self.method.module.backbones():
            backbone.graphed = self.method.acceleration.graphed


def _tensors(batch: Batch) -> dict[str, Any]:
    return {name: value for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}


def _shape(batch: Batch) -> tuple[object, ...]:
    return batch.images.shape, batch.rows


def _copied(groups: Groups) -> Groups:
    return {kind: [tensor.clone() for tensor in tensors] for kind, tensors in groups.items()}


def _restore(groups: Groups, values: Groups) -> None:
    for kind, tensors in groups.items():
        torch._foreach_copy_(tensors, values[kind])


def _distance(first: list[torch.Tensor], second: list[torch.Tensor]) -> float:
    differences = torch._foreach_sub([x.float() for x in first], [x.float() for x in second])
    return torch.stack(torch._foreach_norm(differences)).norm().item()
