"""A backbone with a head: the model that every method ends up with."""

import torch
from torch import nn

from fastnoisy.loading.batches import Batch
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

    def last_layer(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the last layer's input, and its weights: the classes' templates."""
        return features, self.weight


class TwoLayerHead(nn.Module):
    def __init__(self, features: int, width: int, classes: int) -> None:
        super().__init__()
        self.hidden = Head(features, width)
        self.last = Head(width, classes)

    def forward(self, features: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        return self.last(self.hidden(features, gain).relu(), gain)

    def last_layer(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.last.last_layer(self.hidden(features).relu())


def build_head(features: int, classes: int, width: int | None = None) -> Head | TwoLayerHead:
    return TwoLayerHead(features, width, classes) if width else Head(features, classes)


class Classifier(nn.Module):
    starts_warm = False
    """The head is fitted before the first step, so its rate follows the backbone's, however gentle."""
    knows_classes = False
    """The head comes from an earlier run that had all the classes."""

    def __init__(self, backbone: Backbone, classes: int, head_width: int | None = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = build_head(backbone.features, classes, head_width)

    def forward(self, batch: Batch) -> tuple[torch.Tensor, ...]:
        """Run the one training pass of a step."""
        return (self.classify(batch.images),)

    def classify(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(images))

    def backbones(self) -> list[Backbone]:
        return [module for module in self.modules() if isinstance(module, Backbone)]
