"""A frozen network that turns images into features, and the name under which the store keeps them."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import timm
import torch

from fastnoisy.models.backbone import Backbone
from fastnoisy.models.weights import checksum
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.arrays import spread

_DEFAULT_MODELS = {"cpu": "vit_small_patch14_dinov2.lvd142m", "cuda": "vit_base_patch14_dinov2.lvd142m"}
"""The base model has four times the arithmetic of the small one, which a GPU can afford."""
_DINOV2_SIDE = 224
"""Its own 518 pixels cost six times as much."""
_DINOV2_SIDE_FOR_THUMBNAILS = 112
_THUMBNAIL_SIDE = 64
"""A CPU does not enlarge images this small to 224 pixels: half of that is four times as fast."""
_REMEDY = (
    "Check the name and the network. Offline, run `hf download timm/{0}` on a machine that is online, and copy its "
    "~/.cache/huggingface here. `train` also runs with --teacher none."
)


@dataclass(frozen=True)
class Encoder:
    """It sees the largest centre square of each image."""

    model: str
    """A timm model."""
    image_size: int | None = None
    """If unset, the model's own."""
    trained: Backbone | None = None
    """The network itself, where its weights are not the model's published ones."""

    @cached_property
    def backbone(self) -> Backbone:
        """It is loaded on first use, so stored features need neither the weights nor a network."""
        if self.trained is not None:
            return self.trained
        with torch.random.fork_rng([]):  # a run's random numbers must not depend on what was stored already
            frozen = Backbone(
                self.model, pretrained=True, image_size=self.image_size, remedy=_REMEDY.format(self.model)
            )
        frozen.architecture = replace(frozen.architecture, enlarges_bicubic=True)
        return frozen

    @property
    def side(self) -> int:
        return self.image_size or self.backbone.image_size

    @cached_property
    def key(self) -> str:
        """A digest of all that decides the features. A run or a folder can change under its name, so weights count."""
        is_published = self.trained is None and ":" not in self.model and timm.is_model(self.model)
        config = timm.get_pretrained_cfg(self.model) if is_published else None
        if config is not None and config.hf_hub_id:
            network = config.hf_hub_id
        else:
            backbone = self.backbone
            network = f"{checksum(backbone.state_dict())} {tuple(backbone.mean)} {tuple(backbone.std)}"
        is_bicubic = self.trained is None
        return hashlib.sha256(f"{network} {self.side} {is_bicubic}".encode()).hexdigest()[:32]


def default_encoder(
    dataset: Dataset, device: torch.device, model: str | None = None, image_size: int | None = None
) -> Encoder:
    """Fill in whichever of the model and the size is unset."""
    model = model or _DEFAULT_MODELS[device.type]
    if image_size is None and "dinov2" in model:
        ids = spread(len(dataset))
        has_thumbnails = np.median(np.minimum(dataset.width[ids], dataset.height[ids])) <= _THUMBNAIL_SIDE
        image_size = _DINOV2_SIDE_FOR_THUMBNAILS if has_thumbnails and device.type == "cpu" else _DINOV2_SIDE
    return Encoder(model, image_size)
