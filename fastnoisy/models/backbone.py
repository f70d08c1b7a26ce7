"""Any timm model as a function from images to fp32 features."""

from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.models import small_images  # noqa: F401 (registers the models)
from fastnoisy.models.cuda_graph import GraphedCall
from fastnoisy.models.inference import InferencePass
from fastnoisy.models.resnet import folded_features

_LATE_LAYERS = ("net.layer3.", "net.layer4.")
"""What follows the cut of `fused_features`: 94% of a ResNet50's weights, in the first half of its backward pass."""


class Backbone(nn.Module):
    """Computes in the dtype of its images. Its weights stay fp32 and contiguous, which DeepSpeed needs."""

    def __init__(self, name: str, *, pretrained: bool, image_size: int | None, dropout: float = 0.0) -> None:
        super().__init__()
        self.net, self.arguments = _create(name, pretrained, image_size, dropout)
        config = self.net.pretrained_cfg
        self.image_size: int = image_size or config["input_size"][-1]
        self.has_fixed_size: bool = config.get("fixed_input_size", False)
        self.mean = config.get("mean", IMAGENET_DEFAULT_MEAN)
        self.std = config.get("std", IMAGENET_DEFAULT_STD)
        self.features: int = getattr(self.net, "head_hidden_size", None) or self.net.num_features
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


def _create(name: str, pretrained: bool, image_size: int | None, dropout: float) -> tuple[Any, dict[str, Any]]:
    """Return the model, and the arguments that timm needs to build it again."""
    if ":" not in name and not timm.is_model(name):
        raise unknown("model", name, timm.list_models())
    options: dict[str, Any] = {"drop_rate": dropout} if dropout else {}
    try:
        config: Any = timm.create_model(name).default_cfg if ":" in name else timm.get_pretrained_cfg(name)
        config = config if isinstance(config, dict) else vars(config) if config else {}
        if config.get("fixed_input_size") and image_size not in (None, config["input_size"][-1]):
            options["img_size"] = image_size
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **options), options
    except Exception as error:  # the hub's client, the weight loader and the model each have their own types
        fix = " Check the name and the network, or train from scratch with --no-pretrained." if pretrained else ""
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise FastnoisyError(f"The model {name} cannot be loaded: {reason}.{fix}") from error
