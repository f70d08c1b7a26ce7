"""What the loop does for a method. `methods.base.Services` documents each call."""

from collections.abc import Callable

import numpy as np
import torch

from fastnoisy.features import Encoder, Features, stored_features
from fastnoisy.training.checkpoints import copied
from fastnoisy.training.engines.side import ReplicatedModel
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.run_state import RunState


class LoopServices:
    def __init__(self, evaluator: Evaluator, state: RunState, stop_signal: Callable[[], int]) -> None:
        self._evaluator = evaluator
        self._state = state
        self._stop_signal = stop_signal
        self.cluster = evaluator.world
        self.device = evaluator.world.device

    def side_model(self, name: str, lr: float) -> ReplicatedModel:
        self._state.side_models[name] = ReplicatedModel(self._evaluator.method.extras[name], lr, self.cluster)
        return self._state.side_models[name]

    def logits(self, ids: np.ndarray) -> torch.Tensor:
        return self._evaluator.logits(ids, self._state.position.image_size)

    def features(self, ids: np.ndarray) -> torch.Tensor:
        return self._evaluator.features(ids, self._state.position.image_size)

    def stored_features(self, encoder: Encoder, ids: np.ndarray) -> Features:
        return stored_features(self._evaluator.dataset, ids, encoder, self.cluster, self._stop_signal)

    def keep(self, name: str) -> None:
        self._state.keep(name)

    def restore(self, name: str) -> None:
        self._state.restore(name)

    def assign(self, weights: dict[str, torch.Tensor]) -> None:
        self._state.load_weights(copied(self._state.weights() | weights))
