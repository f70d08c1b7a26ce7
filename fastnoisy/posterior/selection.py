"""Which rounds are run, and which is kept. A bolder model must predict held-out labels clearly better."""

from collections.abc import Sequence

import torch

from fastnoisy.posterior.calibration import CAUTIOUS, Calibration, explained
from fastnoisy.posterior.evidence import Placed
from fastnoisy.posterior.folds import FOLDS, Samples
from fastnoisy.posterior.junk import with_suspected_junk
from fastnoisy.posterior.rounds import Round, Rounds
from fastnoisy.posterior.targets import first_targets

_MOST_ROUNDS = 4
"""After the first. Later ones move a few samples back and forth, and mend none."""
_MOST_LOGITS = 4e9
"""Samples x classes x rounds. With thousands of classes, fewer rounds are run."""
_CLEARLY = 2.0
"""Standard errors by which one model must predict the labels better than another."""
_INFORMATIVE = 5.0
"""Standard errors by which the images must beat chance. It is more, since fitting T gains a little on any features."""
_FEWEST_SUSPECTS = 30
"""A head cannot learn junk from fewer samples."""


def self_train(views: Sequence[Placed], samples: Samples, classes: int) -> Round:
    """Try three models in turn: the labels are nearly all right; they are noisy; and some images are junk as well."""
    rounds = Rounds(views, samples, classes)
    first = rounds.fit([first_targets(samples, classes)] * FOLDS)
    trained, last_tried = _improve(rounds, first)
    cautious = rounds.calibrated(first.chains, first.experts, last_tried.coupling, CAUTIOUS)
    if not is_informative(cautious.calibration, samples):
        return cautious._replace(coupling=0)
    is_noisy = trained is not first and _advantage(trained, cautious, samples) > _CLEARLY
    best = trained if is_noisy else cautious._replace(coupling=last_tried.coupling)

    neighbours = views[int(best.shares.argmax())].neighbours
    targets = rounds.next_targets(best)
    suspected = with_suspected_junk(targets, explained(best.calibration, samples), neighbours, samples, classes)
    if (suspected[0].classes != targets[0].classes).sum() < _FEWEST_SUSPECTS:
        return best
    with_junk, _ = _improve(rounds, rounds.fit(suspected, best))
    return with_junk if _advantage(with_junk, best, samples) > _CLEARLY else best


def _improve(rounds: Rounds, kept: Round) -> tuple[Round, Round]:
    """Run rounds until one is clearly worse than the one before. Return the last good one, and the last of all."""
    affordable = int(_MOST_LOGITS / (len(rounds.samples.given) * rounds.classes))
    for _ in range(max(1, min(_MOST_ROUNDS, affordable))):
        tried = rounds.fit(rounds.next_targets(kept), kept)
        if _advantage(tried, kept, rounds.samples) < -_CLEARLY:
            break
        kept = tried
    return kept, tried


def is_informative(calibration: Calibration, samples: Samples) -> bool:
    """Return whether the images predict the labels at all. If they do not, they cannot doubt any."""
    return _standard_errors(explained(calibration, samples)) > _INFORMATIVE


def _advantage(one: Round, other: Round, samples: Samples) -> float:
    return _standard_errors(explained(one.calibration, samples) - explained(other.calibration, samples))


def _standard_errors(gains: torch.Tensor) -> float:
    """Return how far the sum of the gains is above 0. The added 1 keeps a tiny sum of tiny gains from counting."""
    return float(gains.sum() / (gains.square().sum() + 1).sqrt())
