"""Any timm model as a function from images to fp32 features."""

from dataclasses import replace
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from fastnoisy.errors import FastnoisyError
from fastnoisy.models import (
    own_modules,
    small_images,  # noqa: F401 (registers the models)
)
from fastnoisy.models.architecture import Architecture
from fastnoisy.models.cuda_graph import GraphedCall
from fastnoisy.models.inference import InferencePass
from fastnoisy.models.resnet import folded_features

_USUAL_SIDE = 224
"""For a user's module that does not say."""
_LATE_LAYERS = ("net.layer3.", "net.layer4.")
"""What follows the cut of `fused_features`: 94% of a ResNet50's weights, in the first half of its backward pass."""


class Backbone(nn.Module):
    """Computes in the dtype of its images. Its weights stay fp32 and contiguous, which DeepSpeed needs."""

    def __init__(
        self,
        name: str,
        *,
        pretrained: bool,
        image_size: int | None,
        dropout: float = 0.0,
        architecture: Architecture | None = None,
        remedy: str = "Check the name and the network, or train from scratch with --no-pretrained.",
    ) -> None:
        """With an `architecture` and no pretrained weights, the folder or the hub in `name` is not needed."""
        super().__init__()
        self.is_own = name.startswith(own_modules.PREFIX)
        self.net: Any
        if self.is_own:
            self.net = own_modules.build_own(name)
            self.architecture = Architecture(name)
        else:
            self.net, self.architecture = _create(name, architecture, pretrained, image_size, dropout, remedy)
        config = getattr(self.net, "pretrained_cfg", {"input_size": [_USUAL_SIDE]})
        self.image_size: int = image_size or config["input_size"][-1]
        self.has_fixed_size: bool = config.get("fixed_input_size", False)
        self.mean = config.get("mean", IMAGENET_DEFAULT_MEAN)
        self.std = config.get("std", IMAGENET_DEFAULT_STD)
        self.features: int
        if self.is_own:
            self.features = own_modules.output_width(self.net, self.image_size)
        else:
            self.features = getattr(self.net, "head_hidden_size", None) or self.net.num_features
        self.fused = False
        """Train a plain ResNet through models/fused_resnet.py on a GPU, and models/resnet.py on a CPU."""
        self.graphed = False
        """Replay training passes from a CUDA graph."""
        self._graph: GraphedCall | None = None

    def forward(self, images: torch.Tensor, cuts: list[torch.Tensor] | None = None) -> torch.Tensor:
        """Return the features. Only a graph's capture passes `cuts`."""
        if self.training and self.graphed and cuts is None:
            if self._graph is None or self._graph.input.shape != images.shape:
                self._graph = None  # frees the last size's memory first
                self._graph = GraphedCall(self, images, lambda name: not self.fused or name.startswith(_LATE_LAYERS))
            return self._graph(images)
        with torch.autocast(images.device.type, torch.bfloat16, images.dtype == torch.bfloat16, cache_enabled=False):
            if not (self.training and self.fused):
                return self.net(images).float()
            if not images.is_cuda:
                return self.net.forward_head(folded_features(self.net, images)).float()
            from fastnoisy.models.fused_resnet import fused_features

            return self.net.forward_head(fused_features(self.net, images, cuts)).float()

    def inference(self, dtype: torch.dtype) -> InferencePass:
        """Return a fast pass from images to fp32 features, with a copy of the weights as they are now."""
        return InferencePass(self.net, dtype)


def _create(
    name: str, architecture: Architecture | None, pretrained: bool, image_size: int | None, dropout: float, remedy: str
) -> tuple[Any, Architecture]:
    """Return the model, and what timm needs to build it again."""
    try:
        architecture = architecture or Architecture.of(name)
        arguments: dict[str, Any] = architecture.arguments | ({"drop_rate": dropout} if dropout else {})
        if image_size and architecture.fixed_side() not in (None, image_size):
            arguments["img_size"] = image_size
        options: dict[str, Any] = arguments | {"num_classes": 0}
        if pretrained:
            net = timm.create_model(name, pretrained=True, **options)
        else:
            overlay = architecture.config or None
            net = timm.create_model(architecture.name, pretrained_cfg_overlay=overlay, **options)
        return net, replace(architecture, arguments=arguments)
    except FastnoisyError:
        raise
    except Exception as error:  # the hub's client, the weight loader and the model each have their own types
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        advice = remedy if pretrained else ""
        raise FastnoisyError(f"The model {name} cannot be loaded: {reason}. {advice}".strip()) from error
