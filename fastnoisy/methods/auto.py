"""The default method: a student that learns the label posterior, which a frozen teacher gives before the first step.

    probe       the posterior, from the teacher's and the student's pretrained features, and a head fitted to it
    fine-tune   on the posterior and the teacher's features. Junk is left out, and unlabelled images come in
    verified    a gentle last epoch on the verified labels, from the weights that were best on val

Where the teacher is absent or weak, the posterior is refreshed from the student's improving features. A student from
scratch has no probe. With no teacher either, it trains on the labels as they are until the first refresh.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from fastnoisy.features import Encoder
from fastnoisy.loading.batches import Batch, Stream, to_device
from fastnoisy.methods.base import VERIFIED_FOR_EACH_CLASS, Method, Services, Stage, Tensors, cross_entropy, one_hot
from fastnoisy.methods.refreshing import noise_found, refresh_epochs, share_of_refresh
from fastnoisy.methods.skipping import Skipping
from fastnoisy.methods.target_table import TargetTable
from fastnoisy.methods.teacher import TARGET_WIDTH, Teacher
from fastnoisy.models.backbone import Backbone
from fastnoisy.models.bayes_expert import BayesExpert
from fastnoisy.models.classifier import Classifier
from fastnoisy.posterior import Beliefs, Samples, choose_fitted, fit_linear_head, fit_pooled
from fastnoisy.settings import Settings
from fastnoisy.shards.labels import Labels
from fastnoisy.storage.arrays import blocks, difference, filtered

_STRONG_TEACHER = 0.5
"""A teacher with this share of the evidence leaves a refresh little to add, so none is made."""
_LEAST_MASS = 0.5
"""A sample whose target sums to less is probably junk, and is not loaded."""
_FEWEST_EPOCHS_FOR_VERIFIED = 4
_VERIFIED_LR_SCALE = 0.1
_PROGRESSIVE_FROM = 192
"""Pixels. Half of a smaller side loses too much."""
_CHUNK_ELEMENTS = 50_000_000
"""Of the features or the posterior of the samples that are judged at once: 200 MB."""


class Student(Classifier):
    starts_warm = True

    def __init__(self, backbone: Backbone, classes: int, *, imitates: bool) -> None:
        super().__init__(backbone, classes)
        self.projection = nn.Linear(backbone.features, TARGET_WIDTH) if imitates else None

    def forward(self, batch: Batch) -> Tensors:
        """Return the logits and, with a teacher to imitate, the guess at its features."""
        features = self.backbone(batch.images)
        if self.projection is None:
            return (self.head(features),)
        return self.head(features), self.projection(features)


class Auto(Method):
    uses_verified = True
    uses_teacher = True
    reads_given_label = True
    is_calibrated = True
    replayable = True
    module: Student

    def __init__(self, settings: Settings, backbone: Backbone, classes: int) -> None:
        super().__init__(settings, backbone, classes)
        self.expert = self.extras["expert"] = BayesExpert(classes)

    def build_module(self, backbone: Backbone) -> Student:
        imitates = self.settings.has_teacher and self.settings.auto.imitation > 0
        return Student(backbone, self.classes, imitates=imitates)

    def prepare(self, labels: Labels, services: Services) -> None:
        settings = self.settings
        samples = len(labels.given)
        self.labels = labels
        self.services = services
        self.ids = labels.visible()
        self.clean_ids = labels.without_reviewed().with_verified()
        self.targets = self.state.targets = TargetTable(samples, self.classes, services.cluster)
        self.skipping = None
        if settings.auto.skip:
            self.skipping = self.state.skipping = Skipping(samples, settings.auto.skip, services.cluster)
        self.teacher_share = self.remember("teacher_share", torch.zeros((), device=services.device))
        self.teacher = None
        if settings.has_teacher:
            self.teacher = Teacher(Encoder(str(settings.teacher), settings.teacher_size), self.ids, services)

        self.probes = int(settings.starts_trained)
        has_clean = VERIFIED_FOR_EACH_CLASS * self.classes <= len(self.clean_ids) < len(labels.with_any()) / 2
        self.tuning = settings.epochs - self.probes - (has_clean and settings.epochs >= _FEWEST_EPOCHS_FOR_VERIFIED)
        self.refreshes = refresh_epochs(self.probes, self.tuning)

    @property
    def has_posterior(self) -> bool:
        return self.targets.is_written

    def stages(self) -> list[Stage]:
        settings = self.settings
        backbone = self.module.backbone
        grows = settings.auto.progressive and not backbone.has_fixed_size and backbone.image_size >= _PROGRESSIVE_FROM
        verified = settings.epochs - self.probes - self.tuning
        return [
            Stage("probe", self.probes, progressive=False),
            Stage("fine-tune", self.tuning, progressive=grows or settings.progressive),
            Stage("verified", verified, _VERIFIED_LR_SCALE, restore="best", progressive=False),
        ]

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        if stage.name == "probe":
            return []
        if self.teacher is not None and not self.has_posterior:
            self._fit_posterior(with_student=False)
        if stage.name == "verified":
            return [self.main_stream(self.clean_ids)]
        ids = self._usable()
        return [self.main_stream(ids if self.skipping is None else self.skipping.staying(ids))]

    def _usable(self) -> np.ndarray:
        """Return the ids that have a target."""
        if not self.has_posterior:
            return self.labels.with_any()
        largest = max(self.targets.sums(self.ids[rows]).max() for rows in blocks(len(self.ids)))
        return filtered(self.ids, lambda ids: self.targets.sums(ids) >= min(_LEAST_MASS, largest))

    def before(self, batch: Batch) -> Batch:
        ids = batch.host_ids
        assert ids is not None
        if self.has_posterior:
            targets = self.targets.read(ids)
        else:
            targets = one_hot(to_device(self.labels.best(ids), self.services.device), self.classes)
        if self.teacher is not None and self.module.projection is not None:
            targets = torch.cat([targets, self.teacher.targets(ids)], 1)
        weights = batch.weights if self.skipping is None else batch.weights * self.skipping.weights[batch.ids]
        return replace(batch, targets=targets, weights=weights)

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        if self.skipping is not None:
            assert batch.targets is not None
            predicted = outputs[0].detach().log_softmax(1)
            self.skipping.observe(batch, F.kl_div(predicted, batch.targets[:, : self.classes], reduction="none").sum(1))
        return outputs

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        """A target lacks its probability of junk, so a doubtful sample weighs less."""
        assert batch.targets is not None
        classes = cross_entropy(outputs[0], batch.targets[:, : self.classes], batch.weights)
        if self.module.projection is None:
            return {"loss": classes}
        cosines = (F.normalize(outputs[1]) * batch.targets[:, self.classes :]).sum(1)
        imitation = ((1 - cosines) * batch.weights).sum()
        return {"loss": classes + self.settings.auto.imitation * imitation, "ce": classes, "imitation": imitation}

    def end_epoch(self, epoch: int, services: Services) -> None:
        if epoch < self.probes:
            self._start_student(*self._fit_posterior(with_student=True))
            return
        if self.skipping is not None:
            self.skipping.reset()
            if epoch + 2 < self.probes + self.tuning:  # the last epoch has every sample
                self.skipping.draw(self._usable(), self.settings.seed, epoch)
        if epoch in self.refreshes and not (self.probes and self.teacher_share >= _STRONG_TEACHER):
            self._fit_posterior(with_student=True)

    def _fit_posterior(self, *, with_student: bool) -> tuple[np.ndarray, torch.Tensor]:
        """Write every sample's target. Return the ids that were fitted on, and their features in the last view."""

        def views(ids: np.ndarray) -> list[Samples]:
            features = [self.teacher.features.tensor(ids)] if self.teacher is not None else []
            if with_student:
                features.append(self.services.features(ids))
            return [Samples.of(each, ids, self.labels) for each in features]

        def store(ids: np.ndarray, posterior: Beliefs) -> None:
            write(ids, self.targets.read(ids).lerp(posterior.dense(self.classes), share))

        fitted = choose_fitted(self.ids, self.labels, self.classes, self.settings.seed)
        fitted_views = views(fitted)
        model = fit_pooled(fitted_views, self.classes)
        self.services.cluster.average(model.tensors())  # a GPU's sums differ in their last bits
        share = self._share_of(model.fitted, fitted, fitted_views[0].given)
        if share == 0:
            return fitted, fitted_views[-1].features
        if share == 1:
            self.expert.assign(model.confusion, model.trust)
            self.expert.agree(self.services.cluster)
        if not self.has_posterior:
            self.teacher_share.fill_(model.shares[0] if self.teacher is not None else 0)
            self.services.cluster.average([self.teacher_share])
        rows = _CHUNK_ELEMENTS // max(self.classes, self.module.backbone.features)
        others = difference(self.ids, fitted)
        with self.targets.rewriting() as write:
            for start in range(0, len(fitted), rows):
                chunk = slice(start, start + rows)
                store(fitted[chunk], model.fitted.rows(chunk))
            for start in range(0, len(others), rows):
                ids = others[start : start + rows]
                store(ids, model.posterior(views(ids)))
        return fitted, fitted_views[-1].features

    def _share_of(self, posterior: Beliefs, ids: np.ndarray, given: torch.Tensor) -> float:
        """Return a new posterior's share of each target, which is the same on all ranks."""
        if not self.has_posterior:
            return 1.0
        earlier = Beliefs(*self.targets.candidates(ids))
        rates = torch.stack([noise_found(earlier, given), noise_found(posterior, given)])
        self.services.cluster.average([rates])
        return share_of_refresh(*rates.tolist())

    def _start_student(self, ids: np.ndarray, features: torch.Tensor) -> None:
        """Fit the layers on top of the pretrained features, so that the first steps do not disturb those."""
        layers = {}
        if not self.module.knows_classes:
            layers["head"] = self._fit_head(ids, features)
        if self.teacher is not None and self.module.projection is not None:
            layers["projection"] = self.teacher.fit_projection(ids, features)
        weights: dict[str, torch.Tensor] = {}
        for name, (weight, bias) in layers.items():
            weights |= {f"{name}.weight": weight.contiguous(), f"{name}.bias": bias}
        self.services.cluster.average(list(weights.values()))
        self.services.assign(weights)

    def _fit_head(self, ids: np.ndarray, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        targets = Beliefs(*self.targets.candidates(ids))
        return fit_linear_head(features, targets, self.classes)

    def teacher_head(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        if self.teacher is None:
            return None
        fitted = choose_fitted(self.ids, self.labels, self.classes, self.settings.seed)
        return self._fit_head(fitted, self.teacher.features.tensor(fitted))

    def predict_with_label(self, logits: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        return self.expert(logits, given)
