"""`fastnoisy.load`: a run's classifier as a torch module, for the user's own code."""

from collections import OrderedDict
from typing import Any

from torch import nn

from fastnoisy.storage.urls import PathLike
from fastnoisy.training.trained import Trained


def load(run: PathLike, *, checkpoint: str = "best") -> nn.Module:
    """Return a module in evaluation mode, from normalised images to logits.

    Its attributes `classes`, `image_size`, `mean` and `std` say what it takes and gives.
    """
    trained = Trained.load(run, checkpoint)
    backbone = trained.method.module.backbone
    model: Any = nn.Sequential(OrderedDict(backbone=backbone.net, head=trained.method.module.head))
    model.classes = trained.classes
    model.image_size = trained.position.image_size
    model.mean = tuple(backbone.mean)
    model.std = tuple(backbone.std)
    return model.eval()
