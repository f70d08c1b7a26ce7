"""`--averaging`: an exponential moving average of the weights, which is what gets validated and published."""

import torch

from fastnoisy.training.checkpoints import State

STEPS_BETWEEN_UPDATES = 4
"""An update reads every weight, which ZeRO-3 must gather first. Neighbouring steps' weights hardly differ."""


class WeightAverage:
    def __init__(self, horizon: float, device: torch.device) -> None:
        """`horizon` is the share of the run after which a step's weights count for 1/e."""
        self._horizon = horizon
        self._device = device
        self.weights: dict[str, torch.Tensor] = {}
        """Empty until the first update."""

    def update(self, weights: State, step_share: float) -> None:
        """Take in the present weights. One step is `step_share` of the run."""
        if not self.weights:
            self.load({name: tensor for name, tensor in weights.items() if tensor.is_floating_point()})
            return
        rate = min(STEPS_BETWEEN_UPDATES * step_share / self._horizon, 1)
        torch._foreach_lerp_(list(self.weights.values()), [weights[name] for name in self.weights], rate)

    def load(self, weights: State) -> None:
        self.weights = {name: tensor.to(self._device, copy=True) for name, tensor in weights.items()}
