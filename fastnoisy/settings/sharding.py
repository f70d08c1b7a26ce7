"""The settings of `shard`. A field's docstring is its help text."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Lt

from fastnoisy.settings.ranges import Count, Fraction


@dataclass(frozen=True, kw_only=True)
class ShardSettings:
    label_column: str | None = None
    """The column of given (noisy) labels, if not `label`. A,B,C for one-hot columns; `folder` or `subfolder`."""
    path_column: str | None = None
    """The table's column of image paths or ids, if it is not `path`, `file_name`, `filename` or `image`."""
    image_root: str | None = None
    """The folder or archive that a table's paths start from, if not its own or the one candidate beside it."""
    true_label_column: str | None = None
    """The table's column of verified labels, if it is not `true_label`."""
    oracle_column: str | None = None
    """A column of true labels that scores an experiment: hidden in train, and verified in val and test."""
    group_column: str | None = None
    """A column, such as the sender or the product, whose values each stay on one side of every split and fold."""
    val_fraction: Annotated[float, Ge(0), Lt(1)] | None = None
    """Move images from train to val, stratified and by group, until it has this share of the labelled samples."""
    test_fraction: Annotated[float, Ge(0), Lt(1)] | None = None
    """The same for test."""
    unlabelled: tuple[str, ...] = ()
    """Labels that mean "no label", such as "Not sure". Their images stay, and may be in any class."""
    junk: tuple[str, ...] = ()
    """Labels that mean "in none of the classes", such as "Other"."""
    merge: tuple[str, ...] = ()
    """Merge classes, or rename one, as OLD=NEW."""
    min_class_size: Count | None = None
    """A label with fewer samples than this is no class, and its samples are junk."""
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
    """Add the source's new samples to the data set. Ids, class numbers and the shaping options stay as they are."""
    key_prefix: str = ""
    """Put this before each path, to tell an appended source's from earlier ones."""
    seed: int = 0
    """Seeds the noise and the order in the shards."""
    workers: Count | None = None
    """Processes that check images; one for each core if unset."""
