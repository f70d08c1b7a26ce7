"""A backbone with a linear head: the model that every method ends up with."""

import torch
from torch import nn

from fastnoisy.batches import Batch
from fastnoisy.models.backbone import Backbone


def scale_gradient(tensor: torch.Tensor, gain: float | torch.Tensor) -> torch.Tensor:
    """Return the same values, whose gradient is multiplied by `gain` on its way back."""
    return tensor.detach() + gain * (tensor - tensor.detach())


class Head(nn.Linear):
    def forward(self, features: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        """Return logits. `gain` scales the gradient of the head's own weights, and not that of the features."""
        if gain == 1:
            return super().forward(features)
        return nn.functional.linear(features, scale_gradient(self.weight, gain), scale_gradient(self.bias, gain))


class Classifier(nn.Module):
    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone, Head(backbone.features, classes)

    def forward(self, batch: Batch) -> tuple[torch.Tensor, ...]:
        """Run the one training pass of a step."""
        return (self.classify(batch.images),)

    def classify(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(images))
