"""All that a run must have back to go on, gathered under names, and put back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastnoisy.distributed.world import World
from fastnoisy.methods.base import Method
from fastnoisy.methods.target_table import TargetTable
from fastnoisy.models.bayes_expert import upgrade_experts
from fastnoisy.training.averaging import STEPS_BETWEEN_UPDATES, WeightAverage
from fastnoisy.training.checkpoints import Position, State, copied, prefixed, section
from fastnoisy.training.engines.base import Engine
from fastnoisy.training.engines.side import ReplicatedModel

EXTRAS = "extras."


class RunState:
    """Every rank must make the same calls."""

    def __init__(self, method: Method, engine: Engine, world: World) -> None:
        self._method = method
        self._engine = engine
        self._world = world
        self.position = Position()
        self._average = WeightAverage(method.settings.averaging, world.device)
        self.side_models: dict[str, ReplicatedModel] = {}
        self.kept: dict[str, State] = {}

    def statistics(self) -> dict[str, torch.Tensor]:
        """Return BatchNorm's running statistics, which differ between ranks within an epoch."""
        saved = self._method.module.state_dict().keys()
        buffers = self._method.module.named_buffers()
        return {name: buffer for name, buffer in buffers if name in saved and buffer.is_floating_point()}

    def weights(self) -> dict[str, torch.Tensor]:
        """Return the live tensors, not copies."""
        return {**self._engine.weights(), **self._method.extras.state_dict(prefix=EXTRAS)}

    def load_weights(self, weights: State) -> None:
        """Go on from other weights. Their average starts afresh."""
        self._average.load({})
        self._overwrite(weights)

    def _overwrite(self, weights: State) -> None:
        self._engine.load_weights({name: tensor for name, tensor in weights.items() if not name.startswith(EXTRAS)})
        self._method.extras.load_state_dict(section(EXTRAS, weights))

    def end_step(self, step_share: float) -> None:
        """Count a step that was `step_share` of the run."""
        self.position.step += 1
        if self._method.settings.averaging and self.position.step % STEPS_BETWEEN_UPDATES == 0:
            statistics = {name: buffer.clone() for name, buffer in self.statistics().items()}
            self._world.average(list(statistics.values()))
            self._average.update({**self._engine.weights(), **statistics}, step_share)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the weights' average, if there is one, in their place for the length of the block."""
        if not self._average.weights:
            yield
            return
        live = copied(self.weights())
        self._overwrite(live | copied(self._average.weights))
        yield
        self._overwrite(live)

    def keep(self, name: str) -> None:
        self.kept[name] = copied(self.weights())

    def restore(self, name: str) -> None:
        if name in self.kept:  # a run that was given more epochs may have had no use for it
            self.load_weights(self.kept[name])

    def gather(self) -> dict[str, torch.Tensor]:
        """Return all that may change in a step."""
        weights = self.weights()
        statistics = self.statistics()
        state = {}
        if self.position.step_in_epoch and self._world.size > 1 and statistics:
            # Each rank's own are kept too, so that a checkpoint's moment leaves no trace in the run.
            ranks = self._world.gather(torch.cat([buffer.flatten() for buffer in statistics.values()])[None])
            weights |= self._unflatten(ranks.mean(0))
            state["statistics_by_rank"] = ranks
        state |= prefixed("weights/", weights) | prefixed("method/", self._method.state.state_dict())
        state |= prefixed("average/", self._average.weights)
        state |= prefixed("moments/", self._engine.moments() if self.position.step else {})
        for name, side_model in self.side_models.items():
            state |= prefixed(f"side/{name}/", side_model.state())
        return state

    def lasting(self) -> dict[str, State]:
        """Return, by prefix, the rest of the state: what is replaced now and then, and never changed in place."""
        kept = {f"kept/{name}/": weights for name, weights in self.kept.items()}
        return kept | {prefix: table.rows for prefix, table in self._target_tables().items() if table.is_written}

    def _target_tables(self) -> dict[str, TargetTable]:
        modules = self._method.state.named_modules()
        return {f"method/{name}.": module for name, module in modules if isinstance(module, TargetTable)}

    def upgrade(self, state: dict[str, torch.Tensor]) -> None:
        """Put the weights in a checkpoint of an earlier format version into their present form, in place."""
        upgrade_experts(self._method.extras, state, f"weights/{EXTRAS}")

    def load(self, state: State, position: Position) -> None:
        """Take back what `gather` and `lasting` gave, in one mapping."""
        self.position = position
        self.load_weights(section("weights/", state))
        self._average.load(section("average/", state))
        if len(state.get("statistics_by_rank", ())) == self._world.size:
            own = self._unflatten(state["statistics_by_rank"][self._world.rank])
            for name, buffer in self.statistics().items():
                buffer.copy_(own[name])
        if position.step:
            self._engine.load_moments(section("moments/", state), position.step)
        # A checkpoint of format version 1 has no state of the method, which then starts afresh.
        self._method.state.load_state_dict(section("method/", state), strict=False)
        for prefix, table in self._target_tables().items():
            table.load(section(prefix, state))
        for name, side_model in self.side_models.items():
            side_model.load_state(section(f"side/{name}/", state))
        for name in {key.split("/")[0] for key in section("kept/", state)}:
            self.kept[name] = copied(section(f"kept/{name}/", state))

    def _unflatten(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        buffers = self.statistics()
        parts = flat.split([buffer.numel() for buffer in buffers.values()])
        return {name: part.view_as(buffer) for (name, buffer), part in zip(buffers.items(), parts, strict=True)}
