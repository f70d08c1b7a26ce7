"""Taking a run's checkpoints, and going on from its newest."""

import math
import time
from collections.abc import Callable

import torch

from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.training import checkpoints
from fastnoisy.training.checkpoints import CheckpointWriter
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.run_state import RunState


class Saver:
    """Every rank must make the same calls. Rank 0 writes, in the background."""

    def __init__(
        self, folder: RunFolder, state: RunState, world: World, keep: int, before_writing: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._state = state
        self._world = world
        self.writer = CheckpointWriter(folder, keep, before_writing)

    def resume(self) -> None:
        """Load the newest whole checkpoint, if there is one."""
        name = self._world.on_main(lambda: checkpoints.newest_whole(self._folder))
        if name is None:
            return
        path = self._folder.path / name
        if not path.is_file():
            raise FastnoisyError(f"Rank {self._world.rank} cannot see {path}. Put RUN on shared storage, or at a URL.")
        saved, position = checkpoints.read(path)
        checkpoints.check_fit(path, checkpoints.section("weights/", saved), self._state.weights())
        self._state.load(saved, position)
        self._world.on_main(lambda: checkpoints.publish_weights(self._folder, saved, position))

    def save(self) -> None:
        """Start to write a checkpoint."""
        started = time.perf_counter()
        position = self._state.position
        saved = self._state.gather()
        live = [t for name, t in saved.items() if t.is_floating_point() and t.numel() and not name.startswith("kept/")]
        peaks = [peak.to(self._world.device) for peak in torch._foreach_norm(live, math.inf)]
        if not torch.stack(peaks).isfinite().all():
            raise diverged("a weight", position.step)
        if self._world.is_main:
            self.writer.save(saved, position)
        position.stall_seconds += time.perf_counter() - started


def diverged(what: str, step: int) -> FastnoisyError:
    return FastnoisyError(
        f"Training diverged: {what} is not finite at step {step}. "
        "No saved file holds broken weights. Start a new run with a lower --lr."
    )
