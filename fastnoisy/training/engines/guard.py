"""Keeping a loss that is not finite away from the weights, without waiting for the device."""

import torch

from fastnoisy.distributed.world import World


class Guard:
    """From the first such loss on any rank, the optimizer skips every update. The loop stops when it next logs."""

    def __init__(self, optimizer: torch.optim.Optimizer, world: World) -> None:
        self._world = world
        self.broken = torch.zeros((), device=world.device)
        if optimizer.defaults.get("fused"):
            optimizer.found_inf = self.broken  # type: ignore[attr-defined]  # as GradScaler sets it
        else:
            optimizer.register_step_pre_hook(self._drop_gradients)

    def watch(self, loss: torch.Tensor, *, ends_step: bool = True) -> None:
        self.broken.add_(~loss.detach().isfinite())
        if ends_step:
            self._world.sum(self.broken).clamp_(max=1)

    def _drop_gradients(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self.broken:
            optimizer.zero_grad()
