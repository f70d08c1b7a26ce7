"""The settings of `shard`. A field's docstring is its help text."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge

from fastnoisy.settings.ranges import Count, Fraction


@dataclass(frozen=True, kw_only=True)
class ShardSettings:
    label_column: str | None = None
    """The table's column of given (noisy) labels, if it is not `label`."""
    path_column: str | None = None
    """The table's column of image paths or ids, if it is not `path`, `file_name`, `filename` or `image`."""
    image_root: str | None = None
    """The folder that a table's paths start from, if it is not the table's own or the one candidate beside it."""
    true_label_column: str | None = None
    """The table's column of verified labels, if it is not `true_label`."""
    oracle_column: str | None = None
    """A column of true labels that scores an experiment: hidden in train, and verified in val and test."""
    noise: str | None = None
    """Corrupt the labels for an experiment: symmetric:R, pair:R, asymmetric:R, instance:R or matrix:FILE."""
    verified_fraction: Fraction = 0.0
    """The share of the hidden true training labels that is revealed as verified."""
    samples_per_shard: Count = 1000
    """The most samples in one tar."""
    max_side: Annotated[int, Ge(8)] | None = None
    """Shrink images whose longer side has more pixels than this. They then load faster."""
    keep_leaks: bool = False
    """Keep the training images that are in val or test too."""
    append: bool = False
    """Add the source's new samples to the data set. Ids and class numbers stay as they are."""
    key_prefix: str = ""
    """Put this before each path, to tell an appended source's from earlier ones."""
    seed: int = 0
    """Seeds the noise and the order in the shards."""
    workers: Count | None = None
    """Processes that check images; one for each core if unset."""
