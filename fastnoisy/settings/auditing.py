"""The settings of `audit`. A field's docstring is its help text."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Le

from fastnoisy.settings.ranges import Side


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    split: Literal["train", "val", "test"] = "train"
    """The split to check."""
    model: str | None = None
    """The pretrained timm model that gives the features; if unset, DINOv2-S on a CPU and DINOv2-B on a GPU."""
    from_run: str | None = None
    """Take the features from this run's best weights."""
    features: str | None = None
    """Your own features, in a .parquet, .npz or .npy file."""
    probabilities: str | None = None
    """Your own classifier's out-of-sample probabilities, in a .parquet, .npz or .npy file."""
    image_size: Side | None = None
    """Side of the model's input; if unset, 224 for DINOv2 (112 for thumbnails on a CPU), or else the model's own."""
    image_checks: bool = True
    """Look for blank, tiny, dark and blurred images, which reads each image once."""
    suspects: Annotated[int, Ge(1), Le(20_000)] = 500
    """The most suspects that report.html and the tasks for Label Studio hold. `fastnoisy review` has all."""
