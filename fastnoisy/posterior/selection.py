"""Which rounds are run, and which is kept.

A bolder model must predict held-out labels clearly better, or overrule many labels and predict them no worse.
"""

from collections.abc import Sequence

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.calibration import BOLD, CAUTIOUS, Calibration, explained
from fastnoisy.posterior.evidence import Placed
from fastnoisy.posterior.folds import Samples
from fastnoisy.posterior.junk import suspect_junk, with_junk
from fastnoisy.posterior.rounds import Round, Rounds
from fastnoisy.posterior.targets import first_targets
from fastnoisy.shards.format import ABSENT

_MOST_ROUNDS = 4
"""After the first. Later ones move a few samples back and forth, and mend none."""
_JUNK_ROUNDS = 2
"""After the one on the first suspects."""
_MOST_LOGITS = 4e9
"""Samples x classes x rounds. With thousands of classes, fewer rounds are run."""
_CLEARLY = 2.0
"""Standard errors by which one model must predict the labels better than another."""
_INFORMATIVE = 5.0
"""Standard errors by which the images must beat chance. It is more, since fitting T gains a little on any features."""
_MOST_LOST = 0.06
"""Matches for each overruled label. Under a 45% pair flip the bound is 0.03, and where overruling harms, over 0.1."""
_FEWEST_SUSPECTS = 30
"""A head cannot learn junk from fewer samples."""


def self_train(views: Sequence[Placed], samples: Samples, classes: int) -> Round:
    """Try three models in turn: the labels are nearly all right; they are noisy; and some images are junk as well."""
    rounds = Rounds(views, samples, classes)
    plain, is_worth_more = _without_junk(rounds)
    return _try_junk(rounds, plain) if is_worth_more else plain


def _without_junk(rounds: Rounds) -> tuple[Round, bool]:
    """Return the better of the first two models, and whether the images say anything about the labels."""
    samples = rounds.samples
    first = rounds.first(first_targets(samples, rounds.classes))
    trained, coupling = _improve(rounds, first)
    cautious = rounds.calibrated(first.experts, coupling, CAUTIOUS)
    if not is_informative(cautious.calibration, samples):
        return cautious._replace(coupling=0), False
    if trained is first:  # it was calibrated before any coupling was known, which flatters its likelihood
        trained = rounds.calibrated(first.experts, coupling, BOLD)._replace(coupling=coupling)
    is_noisy = _advantage(trained, cautious, samples) > _CLEARLY or _overrules_freely(trained, cautious, samples)
    return trained if is_noisy else cautious._replace(coupling=coupling), True


def _try_junk(rounds: Rounds, plain: Round) -> Round:
    """Learn junk as one more class. Only the choice of junk changes from round to round, and the other targets stay."""
    samples = rounds.samples
    neighbours = rounds.views[int(plain.shares.argmax())].neighbours
    is_junk = suspect_junk(explained(plain.calibration, samples), neighbours, samples)
    if is_junk[0].sum() < _FEWEST_SUSPECTS:
        return plain
    last = rounds.fit(with_junk(plain.experts.targets, is_junk, rounds.classes), plain)
    for _ in range(_affordable(rounds, _JUNK_ROUNDS)):
        is_junk = [targets.classes == rounds.classes for targets in rounds.next_targets(last)]
        last = rounds.fit(with_junk(plain.experts.targets, is_junk, rounds.classes), last)
    return last if _advantage(last, plain, samples) > _CLEARLY else plain


def _affordable(rounds: Rounds, wanted: int) -> int:
    return max(1, min(wanted, int(_MOST_LOGITS / (len(rounds.samples.given) * rounds.classes))))


def _improve(rounds: Rounds, first: Round) -> tuple[Round, float]:
    """Run rounds until one is clearly worse than the one before. Return the last good one, and the latest coupling."""
    samples = rounds.samples
    kept = first
    for _ in range(_affordable(rounds, _MOST_ROUNDS)):
        tried = rounds.fit(rounds.next_targets(kept), kept)
        if _advantage(tried, kept, samples) < -_CLEARLY and not _overrules_freely(tried, first, samples):
            break
        kept = tried
    return kept, tried.coupling


def _overrules_freely(bold: Round, other: Round, samples: Samples) -> bool:
    """Return whether `bold` overrules many more labels, while its experts match held-out labels about as often.

    Where nearly half of a class carries one wrong label, experts that hedge between the two are as likely as experts
    that know the class, so likelihood cannot choose. But overruling right labels would cost matches.
    """
    labels = samples.best()
    has_label = labels != ABSENT

    def matches(beliefs: Beliefs) -> torch.Tensor:
        return (beliefs.likeliest() == labels)[has_label].float()

    overruled = (matches(other.calibration.posterior) - matches(bold.calibration.posterior)).sum()
    lost = matches(other.calibration.logits) - matches(bold.calibration.logits)
    lost_at_most = lost.sum().clamp(min=0) + _CLEARLY * (lost.square().sum() + 1).sqrt()
    return bool(lost_at_most < _MOST_LOST * overruled)


def is_informative(calibration: Calibration, samples: Samples) -> bool:
    """Return whether the images predict the labels at all. If they do not, they cannot doubt any."""
    return _standard_errors(explained(calibration, samples)) > _INFORMATIVE


def _advantage(one: Round, other: Round, samples: Samples) -> float:
    return _standard_errors(explained(one.calibration, samples) - explained(other.calibration, samples))


def _standard_errors(gains: torch.Tensor) -> float:
    """Return how far the sum of the gains is above 0. The added 1 keeps a tiny sum of tiny gains from counting."""
    return float(gains.sum() / (gains.square().sum() + 1).sqrt())
