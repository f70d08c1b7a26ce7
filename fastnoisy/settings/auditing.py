"""The settings of `audit`. A field's docstring is its help text."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Le

from fastnoisy.settings.ranges import Side


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    model: str | None = None
    """The pretrained timm model that gives the features; DINOv2-S if unset."""
    from_run: str | None = None
    """Take the features from this run's best weights."""
    image_size: Side | None = None
    """Side of the model's input; if unset, 224 for DINOv2 and otherwise the model's own."""
    suspects: Annotated[int, Ge(1), Le(20_000)] = 500
    """The most flagged samples on the review page, and in the tasks for Label Studio."""
