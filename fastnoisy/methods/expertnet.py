"""ExpertNet (Ghiassi, Birke, Han and Chen): an Amateur reads the image, and an Expert corrects it with the given label.

Each step runs the Amateur once, updates the Expert on the verified rows, and trains the Amateur on the updated
Expert's distribution. Rows with only a given label train the Amateur too, through the Expert.
"""

import copy

import numpy as np
import torch
from torch import nn

from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.methods.base import Method, Services, Stage, Tensors, cross_entropy, unbiased
from fastnoisy.methods.clean_stream import clean_ratio, clean_weight, with_clean_weight
from fastnoisy.methods.confusion import check_pairs, estimate_confusion
from fastnoisy.models.backbone import Backbone
from fastnoisy.models.expert import Expert
from fastnoisy.randomness import stratified, uniform
from fastnoisy.settings import Settings
from fastnoisy.shards import sides
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

_MOST_HELD_OUT = 2000
"""Verified samples that are kept from the Amateur. The cap bounds the data it loses, and the pass after each epoch."""
_MOST_LOGITS = 50_000_000
"""Of the held-out samples, which are one batch: 200 MB. With over 25,000 classes, fewer are held out."""
_FINAL_STEPS = 40
"""Full-batch Adam steps for the final Expert. Few are needed, because it starts from Bayes' rule."""
_FINAL_LR = 3e-3
"""Three times Adam's usual rate, for so short a fit. Early stopping discards a step that overshoots."""


class ExpertNet(Method):
    uses_verified = True
    reads_given_label = True
    replayable = True

    def __init__(self, settings: Settings, backbone: Backbone, classes: int) -> None:
        super().__init__(settings, backbone, classes)
        # Two Experts: `teacher` makes the Amateur's training targets, and `expert` serves predictions.
        self.teacher = Expert(classes, settings.expertnet.expert_width, settings.kernels)
        self.expert = copy.deepcopy(self.teacher)
        self.extras.update({"teacher": self.teacher, "expert": self.expert})

    @classmethod
    def check(cls, labels: Labels, classes: int) -> None:
        check_pairs("expertnet", labels)

    def prepare(self, labels: Labels, services: Services) -> None:
        self.labels = labels
        self.confusion = estimate_confusion(labels, self.classes)
        for expert in (self.teacher, self.expert):
            expert.assign(self.confusion)
        self.untrained = copy.deepcopy(self.expert)
        self.side = services.side_model("teacher", self.settings.expertnet.expert_lr)
        most = min(_MOST_HELD_OUT, _MOST_LOGITS // self.classes)
        self.held_out, self.is_judge = _hold_out(labels, self.settings.expertnet.holdout, most, self.settings.seed)
        groups = labels.groups
        self.ids, self.clean_ids = (
            ids[~np.isin(groups[ids], groups[self.held_out])] for ids in (labels.with_any(), self.clean_set(labels))
        )
        self.clean_weight = clean_weight(labels, len(self.clean_ids), len(self.ids), self.classes)
        self.is_random = torch.tensor(unbiased(labels).verified != ABSENT, device=services.device)
        self.given, self.true = (torch.tensor(x, device=services.device) for x in (labels.given, labels.verified))

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        # A verified sample with no given label gets one drawn from T, so that it can train the Expert too.
        missing = np.flatnonzero((self.labels.verified != ABSENT) & (self.labels.given == ABSENT))
        lots = torch.from_numpy(uniform(missing, self.settings.seed, epoch, "given"))
        drawn = self.confusion.draw(torch.from_numpy(self.labels.verified[missing]).long(), lots)
        self.given[torch.from_numpy(missing)] = drawn.to(self.given)
        main = self.main_stream(self.ids)
        if not len(self.clean_ids) or len(self.clean_ids) >= self.settings.clean_ratio * len(self.ids):
            return [main]
        return [main, self.second_stream(self.clean_ids, main, clean_ratio(self.settings, self.clean_weight))]

    def before(self, batch: Batch) -> Batch:
        return with_clean_weight(batch, self.clean_weight)

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        logits = outputs[0].detach()
        given = self.given[batch.ids]
        true = self.true[batch.ids]
        is_verified = true != ABSENT
        true = true.clamp(min=0).long()
        is_random = self.is_random[batch.ids]  # reviewed suspects would teach the Expert that given labels are wrong
        expert_loss = cross_entropy(self.teacher(logits, given), true, batch.weights * is_random)
        self.side.step(expert_loss)
        with torch.no_grad():
            targets = self.teacher(logits, given).softmax(1)
            # Mix in the true label. Without it the two networks only imitate each other, and can drift together.
            share = (self.settings.expertnet.anchor * is_random + (is_verified & ~is_random))[:, None].to(targets.dtype)
            targets.mul_(1 - share).scatter_add_(1, true[:, None], share)
        return outputs[0], targets, expert_loss.detach()

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits, targets, expert_loss = outputs
        return {"loss": cross_entropy(logits, targets, batch.weights), "expert_ce": expert_loss}

    def end_epoch(self, epoch: int, services: Services) -> None:
        """Fit the Expert that serves predictions, on the held-out samples.

        The teacher is no use for that: it saw the Amateur only on its training samples, and so trusts it too much.
        """
        self.expert.load_state_dict(self.untrained.state_dict())
        if 2 <= self.is_judge.sum() <= len(self.held_out) - 2:
            ids = torch.from_numpy(self.held_out).to(services.device)
            is_judge = torch.from_numpy(self.is_judge).to(services.device)
            _fit(self.expert, services.logits(self.held_out), self.given[ids], self.true[ids].long(), is_judge)

    def predict_with_label(self, logits: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        return self.expert(logits, given)


def _hold_out(labels: Labels, share: float, most: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the verified ids that the Amateur never sees, and a mask of the half that validates the final Expert."""
    if labels.holds_out_by_id:
        verified = labels.with_verified()
        count = min(int(share * len(verified)), most)
        return stratified(verified, labels.verified[verified], count, seed, "expert"), np.arange(count) % 2 == 1
    verified = labels.without_reviewed().with_verified()
    lots = sides.lots(labels.groups[verified], seed, "expert")
    is_held_out = (lots < min(share, most / len(verified))) & (lots < lots.max())  # never every group
    return verified[is_held_out], sides.folds(labels.groups[verified[is_held_out]], 2, seed, "judge") == 1


def _fit(expert: Expert, logits: torch.Tensor, given: torch.Tensor, true: torch.Tensor, is_judge: torch.Tensor) -> None:
    """Train on one half of the samples, with early stopping on the other half, `is_judge`.

    A step's score is its mean drop in validation loss minus two standard errors, so a chance gain is not kept.
    """
    judging = is_judge.nonzero()[:, 0]
    fitted = (~is_judge).nonzero()[:, 0]
    optimizer = torch.optim.Adam(expert.parameters(), _FINAL_LR, fused=True)
    best_gain = logits.new_zeros(())
    first = None
    best = nn.utils.parameters_to_vector(expert.parameters()).detach()
    for _ in range(_FINAL_STEPS):
        losses = nn.functional.cross_entropy(expert(logits, given), true, reduction="none")
        with torch.no_grad():
            first = losses[judging] if first is None else first
            gains = first - losses[judging]
            gain = gains.mean() - 2 * gains.std() / len(gains) ** 0.5
            best = torch.where(gain > best_gain, nn.utils.parameters_to_vector(expert.parameters()), best)
            best_gain = torch.fmax(gain, best_gain)
        losses[fitted].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        for parameter, values in zip(
            expert.parameters(), best.split([p.numel() for p in expert.parameters()]), strict=True
        ):
            parameter.copy_(values.view_as(parameter))
