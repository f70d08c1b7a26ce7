"""The default method: train on the label posterior, which pretrained features give before the first step.

    probe       features once; the posterior, and a head that is already good
    fine-tune   on the posterior, which is refreshed from the improving features
    verified    a gentle last epoch on the verified labels, from the weights that were best on val

Without pretrained weights there is no probe, and the targets are the labels as they are until the first refresh.
"""

import numpy as np
import torch
from torch import nn

from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.methods.base import VERIFIED_FOR_EACH_CLASS, Method, Services, Stage, Tensors, cross_entropy
from fastnoisy.methods.confusion import check_size
from fastnoisy.methods.sample_table import SampleTable
from fastnoisy.models.backbone import Backbone
from fastnoisy.posterior import LabelModel, Samples, choose_fitted, fit_label_model
from fastnoisy.settings import Settings
from fastnoisy.shards.labels import Labels

_REFRESH_AFTER = {True: (0.5,), False: (0.3, 0.45, 0.6, 0.75)}
"""Shares of the fine-tuning, with and without pretrained weights."""
_PROGRESSIVE_FROM = 192
"""Pixels. Half of a smaller side loses too much."""
_CHUNK_ELEMENTS = 50_000_000


class BayesExpert(nn.Module):
    """Corrects a prediction with the given label, as the posterior does."""

    evidence: torch.Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("evidence", torch.zeros(classes, classes))

    def forward(self, logits: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        return logits + self.evidence[given]


class Auto(Method):
    uses_verified = True
    reads_given_label = True
    replayable = True

    def __init__(self, settings: Settings, backbone: Backbone, classes: int) -> None:
        super().__init__(settings, backbone, classes)
        self.expert = self.extras["expert"] = BayesExpert(classes)
        self.module.starts_warm = True

    @classmethod
    def check(cls, labels: Labels, classes: int) -> None:
        check_size("auto", classes)

    def prepare(self, labels: Labels, services: Services) -> None:
        self.labels = labels
        self.ids = labels.with_any()
        self.clean_ids = labels.without_reviewed().with_verified()
        self.best = torch.tensor(labels.best(), device=services.device).long()
        self.targets = self.state.targets = SampleTable(len(self.best), self.classes, services.cluster)
        s = self.settings
        self.probes = int(self.settings.pretrained)
        has_clean = VERIFIED_FOR_EACH_CLASS * self.classes <= len(self.clean_ids) < len(self.ids) / 2
        self.tuning = s.epochs - self.probes - (has_clean and s.epochs >= 4)
        ends = {max(round(share * self.tuning), 1) for share in _REFRESH_AFTER[s.pretrained]}
        self.refreshes = {self.probes + end - 1 for end in ends if end < self.tuning or not s.pretrained}

    def stages(self) -> list[Stage]:
        s = self.settings
        backbone = self.module.backbone
        grows = s.auto.progressive and not backbone.has_fixed_size and backbone.image_size >= _PROGRESSIVE_FROM
        return [
            Stage("probe", self.probes, progressive=False),
            Stage("fine-tune", self.tuning, progressive=grows or s.progressive),
            Stage("verified", s.epochs - self.probes - self.tuning, 0.1, restore="best", progressive=False),
        ]

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        if stage.name == "probe":
            return []
        return [self.main_stream(self.clean_ids if stage.name == "verified" else self.ids)]

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        targets = self.targets.read(batch.ids)
        # Whatever a row lacks of 1, which is all of it before the first refresh, goes to the sample's own label.
        targets = targets.scatter_add(1, self.best[batch.ids, None], 1 - targets.sum(1, keepdim=True))
        return {"loss": cross_entropy(outputs[0], targets, batch.weights)}

    def end_epoch(self, epoch: int, services: Services) -> None:
        if epoch < self.probes:
            heads = self._refresh(services, 1).heads
            services.assign({"head.weight": heads.weight.mean(0), "head.bias": heads.bias.mean(0)})
        elif epoch in self.refreshes:
            # Tuned features have seen the labels, so the earlier posterior keeps a say.
            self._refresh(services, 1 if not self.probes and epoch == min(self.refreshes) else 0.5)

    def _refresh(self, services: Services, share: float) -> LabelModel:
        fitted = choose_fitted(self.ids, self.labels, self.classes, self.settings.seed)
        samples = Samples.of(services.features(fitted), fitted, self.labels)
        model = fit_label_model(samples, self.classes)
        services.cluster.average(model.tensors())  # a GPU's sums differ in their last bits
        if share == 1:
            self.expert.evidence.copy_(model.trust * model.confusion.T.log())
        rows = _CHUNK_ELEMENTS // max(self.classes, self.module.backbone.features)

        def store(ids: np.ndarray, chunk: Samples) -> None:
            places = torch.from_numpy(ids).to(services.device)
            posterior = model.posterior(chunk).dense(self.classes)
            self.targets.write_everywhere(places, self.targets.read(places).lerp(posterior, share))

        for start in range(0, len(fitted), rows):
            store(fitted[start : start + rows], Samples(*(part[start : start + rows] for part in samples)))
        others = np.setdiff1d(self.ids, fitted, assume_unique=True)
        for start in range(0, len(others), rows):
            ids = others[start : start + rows]
            store(ids, Samples.of(services.features(ids), ids, self.labels))
        return model

    def predict_with_label(self, logits: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        return self.expert(logits, given)
