"""The settings that belong to one method. A field's docstring is its help text."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Le, Lt

from fastnoisy.settings.ranges import Count, Fraction, Weight


@dataclass(frozen=True, kw_only=True)
class DatSettings:
    alpha: Weight = 0.1
    """Weight of the discrepancy that the second head maximises."""
    beta: Weight | None = None
    """Final weight of the discrepancy that the backbone minimises; if unset, it follows the memorising."""
    beta_ramp: Fraction = 0.5
    """The share of the run over which beta rises from 0, where it is given or there is no probe."""
    jsd: Weight = 1.0
    """Weight of the Jensen-Shannon term in the discrepancy."""
    entropy: Weight = 1.0
    """Weight of the two entropies in the discrepancy."""
    head_width: Count | None = None
    """Units in a hidden layer of each head; none if unset."""
    strict: bool = False
    """Follow Algorithm 1: the discrepancy is on the clean batch alone, which counts as much as the noisy one."""


@dataclass(frozen=True, kw_only=True)
class ExpertNetSettings:
    expert_lr: Weight = 1e-3
    """The Expert's learning rate (Adam)."""
    expert_width: Count = 128
    """Units in each of the Expert's hidden layers."""
    anchor: Fraction = 0.5
    """The true label's share in a verified sample's target; the rest is the Expert's. The paper has 0."""
    holdout: Annotated[float, Ge(0), Le(0.5)] = 0.1
    """The share of verified samples (2,000 at most) kept from the Amateur, to fit the final Expert."""


@dataclass(frozen=True, kw_only=True)
class BootstrapSettings:
    hard: bool = False
    """Mix in the predicted class, and not the predicted distribution."""
    beta: Fraction | None = None
    """The given label's share of the target; 0.95 if unset, or 0.8 if hard."""


@dataclass(frozen=True, kw_only=True)
class CoTeachingSettings:
    noise_rate: Fraction | None = None
    """The share of each batch to forget; estimated if unset."""
    ramp: Fraction = 0.2
    """The share of the run over which that share rises from 0."""
    wait: bool = True
    """Forget nothing until the networks begin to memorise."""


@dataclass(frozen=True, kw_only=True)
class PencilSettings:
    compatibility: Weight = 0.3
    """Weight of the pull of the label distributions towards the given labels, against the KL term."""
    entropy: Weight = 0.1
    """Weight of the predictions' entropy, against the KL term."""
    wait: bool = True
    """Let the labels move as soon as the network begins to memorise, and otherwise late."""


@dataclass(frozen=True, kw_only=True)
class ElrSettings:
    strength: Weight = 3.0
    """Lambda, the regulariser's weight."""
    momentum: Fraction = 0.7
    """Of the running mean of each sample's predictions."""
    wait: bool = True
    """Keep the regulariser weak until the network begins to memorise."""


@dataclass(frozen=True, kw_only=True)
class AutoSettings:
    progressive: bool = True
    """Fine-tune with progressive resizing, where the images have 192 pixels or more."""
    imitation: Weight = 4.0
    """Weight of the cosine distance between a projection of the student's features and the teacher's."""
    skip: Annotated[float, Ge(0), Lt(1)] = 0.0
    """The probability that a sample which is already learnt sits out an epoch."""
