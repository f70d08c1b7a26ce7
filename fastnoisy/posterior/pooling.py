"""Several views of the same samples, such as a teacher's features and a student's, pooled by how well each predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.folds import Samples
from fastnoisy.posterior.model import LabelModel, fit_label_model


@dataclass(frozen=True)
class PooledModel:
    models: list[LabelModel]
    weights: torch.Tensor

    @property
    def shares(self) -> list[float]:
        return self.weights.tolist()

    @property
    def confusion(self) -> torch.Tensor:
        return self.models[int(self.weights.argmax())].confusion

    @property
    def trust(self) -> torch.Tensor:
        return self.models[int(self.weights.argmax())].trust

    def tensors(self) -> list[torch.Tensor]:
        return [self.weights, *(tensor for model in self.models for tensor in model.tensors())]

    def posterior(self, views: Sequence[Samples]) -> Beliefs:
        best = int(self.weights.argmax())
        return self.models[best].posterior(views[best])


def fit_pooled(views: Sequence[Samples], classes: int) -> PooledModel:
    """Give the whole say to the view whose out-of-fold heads agree with the most labels."""
    models = [fit_label_model(view, classes) for view in views]
    agreement = torch.stack(
        [
            (model.heads.scores(view.features.float(), view.folds).likeliest() == view.best()).sum()
            for model, view in zip(models, views, strict=True)
        ]
    )
    return PooledModel(models, torch.nn.functional.one_hot(agreement.argmax(), len(views)).float())
