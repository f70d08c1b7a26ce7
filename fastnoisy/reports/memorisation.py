"""How far a run has learnt its wrong labels, as a number and as a picture."""

from typing import Any

import numpy as np
import torch

from fastnoisy.randomness import shuffled
from fastnoisy.reports import plots
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.oracle import oracle_labels
from fastnoisy.training.scoring import Exam
from fastnoisy.training.seen import Divided
from fastnoisy.training.trained import Trained

_MOST_WRONG_LABELS = 5000
"""They put the share within about 1.5 points."""
_POINTS = 600
"""More would hide each other in a panel."""


def memorised(trained: Trained, exam: Exam, divided: Divided) -> float | None:
    """Return the share of the wrong training labels that the weights repeat.

    The truth is as it is known now. A label that was corrected before the run began was never trained on.
    """
    dataset = exam.dataset
    train = divided.splits.train
    then = divided.dataset.labels
    given = dataset.labels.given[train]
    verified = dataset.labels.verified[train]
    truth = np.where(verified != ABSENT, verified, oracle_labels(dataset)[train])
    is_wrong = (given != ABSENT) & (truth != ABSENT) & (given != truth) & ~then.reviewed[train]
    if trained.method.uses_verified:  # it was told of those
        is_wrong &= then.verified[train] == ABSENT
    if not is_wrong.any():
        return None
    ids = np.sort(shuffled(train[is_wrong], "memorised")[:_MOST_WRONG_LABELS])
    size = trained.position.image_size
    predicted = trained.evaluator(dataset).predict(ids, exam.labels(ids), size, merged=exam.merged).predicted
    return float((predicted == exam.renumber(dataset.labels.given[ids])).mean())


def feature_picture(
    trained: Trained, exam: Exam, train: np.ndarray, held_out: np.ndarray, split: str
) -> dict[str, Any] | None:
    """Project three classes' features onto the plane through their templates (DAT's section 4.4)."""
    labels = exam.labels(np.concatenate([train, held_out]))
    chosen = np.unique(labels.best()[held_out])[:3]
    if len(chosen) < 3:
        return None
    outputs = chosen if exam.merged is None else np.unique(exam.merged, return_index=True)[1][chosen]
    evaluator = trained.evaluator(exam.dataset)
    head = trained.method.module.head
    panels = {}
    for title, ids, values in (("train, by given label", train, labels.given), (split, held_out, labels.best())):
        ids = np.sort(shuffled(ids[np.isin(values[ids], chosen)], "picture")[:_POINTS])
        if len(ids):
            with torch.no_grad():
                features, templates = head.last_layer(evaluator.features(ids, trained.position.image_size))
            plane = plots.template_plane(templates.detach().cpu().numpy()[outputs])
            panels[title] = features.cpu().numpy() @ plane, np.searchsorted(chosen, values[ids])
    return {"classes": [exam.classes[number] for number in chosen], "image": plots.feature_picture(panels)}
