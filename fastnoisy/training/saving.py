"""Taking a run's checkpoints, and going on from its newest."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch

from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.node_files import node_copy
from fastnoisy.training import attachments, checkpoints
from fastnoisy.training.checkpoints import CheckpointWriter
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.run_state import RunState
from fastnoisy.training.tensor_files import read_tensors


class Saver:
    """Every rank must make the same calls. Rank 0 writes, in the background."""

    def __init__(
        self, folder: RunFolder, state: RunState, world: World, keep: int, before_writing: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._state = state
        self._world = world
        self.writer = CheckpointWriter(folder, keep, before_writing)

    def resume(self, *, read_only: bool = False) -> None:
        """Load the newest whole checkpoint, if there is one. With `read_only`, the folder stays as it is."""
        name = self._world.on_main(lambda: checkpoints.newest_whole(self._folder, read_only=read_only))
        if name is None:
            return
        path = self._folder.path / name
        if not path.is_file():
            raise FastnoisyError(f"Rank {self._world.rank} cannot see {path}. Put RUN on shared storage, or at a URL.")
        saved, position = checkpoints.read(path)
        self._state.upgrade(saved)
        checkpoints.check_fit(path, checkpoints.section("weights/", saved), self._state.weights())
        attached = attachments.named_by(path)
        with ExitStack() as downloads:
            for prefix, file_name in attached.items():
                # Rank 0 has just checked it. Mapped and unchecked, a table is read by one rank of each node.
                local = downloads.enter_context(node_copy(self._folder.path / file_name))
                saved |= checkpoints.prefixed(prefix, read_tensors(local)[0])
            self._state.load(saved, position)
        for prefix, state in self._state.lasting().items():
            if prefix in attached:
                self.writer.attachments.note_saved(prefix, state, attached[prefix])
        if not read_only:
            self._world.on_main(lambda: checkpoints.publish_weights(self._folder, saved, position))

    def save(self) -> None:
        """Start to write a checkpoint."""
        started = time.perf_counter()
        position = self._state.position
        saved = self._state.gather()
        live = [tensor for tensor in saved.values() if tensor.is_floating_point() and tensor.numel()]
        peaks = [peak.to(self._world.device) for peak in torch._foreach_norm(live, math.inf)]
        is_broken = not torch.stack(peaks).isfinite().all()
        if self._world.vote([int(is_broken)])()[0]:  # only rank 0 has the whole of a large table
            raise diverged("a weight", position.step)
        if self._world.is_main:
            self.writer.save(saved, position, self._state.lasting())
        position.stall_seconds += time.perf_counter() - started


def diverged(what: str, step: int) -> FastnoisyError:
    return FastnoisyError(
        f"Training diverged: {what} is not finite at step {step}. "
        "No saved file holds broken weights. Start a new run with a lower --lr."
    )
