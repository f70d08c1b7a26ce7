"""Co-teaching (Han et al., NeurIPS 2018): each of two networks trains on the other's small-loss samples."""

import copy

import torch
from torch.nn import functional as F

from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.methods.base import Services, Stage, Tensors, cross_entropy
from fastnoisy.methods.noise_rate import NoiseRate, smallest
from fastnoisy.methods.probe import WaitingMethod
from fastnoisy.models.backbone import Backbone
from fastnoisy.models.classifier import Classifier
from fastnoisy.shards.labels import Labels

_MOST_FORGOTTEN = 0.5
"""The cap on an estimated forget rate. Above it, two weak networks may keep only the classes they already know."""


class Twins(Classifier):
    def __init__(self, backbone: Backbone, twin: Backbone, classes: int) -> None:
        super().__init__(backbone, classes)
        self.twin = Classifier(twin, classes)

    def forward(self, batch: Batch) -> Tensors:
        return self.classify(batch.images), self.twin.classify(batch.images)


class CoTeaching(WaitingMethod):
    replayable = True

    def build_module(self, backbone: Backbone) -> Twins:
        """Pretrained networks start with equal backbones, so only their random heads make them disagree."""
        settings = self.settings
        if settings.starts_trained:
            return Twins(backbone, copy.deepcopy(backbone), self.classes)
        twin = Backbone(
            settings.model, pretrained=False, image_size=settings.image_size, architecture=backbone.architecture
        )
        return Twins(backbone, twin, self.classes)

    def waits(self) -> bool:
        """To a network that underfits, the hard samples have large losses too, and it would never learn them."""
        return self.settings.coteaching.wait

    def prepare(self, labels: Labels, services: Services) -> None:
        super().prepare(labels, services)
        self.labels = labels
        self.services = services
        self.world = services.cluster
        self.noise = self.state.noise = NoiseRate(services.cluster)
        self.risen = torch.zeros((), device=services.device)

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        if epoch == 0 and self.settings.coteaching.noise_rate is None:
            self.noise.fit_posterior(self.labels, self.classes, self.settings, self.services)
        return super().start_epoch(epoch, stage)

    def start_step(self, progress: float) -> None:
        super().start_step(progress)
        ramp = self.settings.coteaching.ramp
        self.risen.fill_(min(progress / ramp, 1) if ramp else 1)
        self.risen *= self.probe.need()
        self.noise.start_step(progress, self.probe)

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        """Select the small-loss samples within the global batch, so that the number of ranks does not matter."""
        super().between(outputs, batch)
        given = self.given[batch.ids]
        rate = self.settings.coteaching.noise_rate
        if rate is None:
            self.noise.observe(outputs[0] + outputs[1], given, batch.weights)
        forgotten = self.risen * (self.noise.value().clamp(max=_MOST_FORGOTTEN) if rate is None else rate)
        losses = [F.cross_entropy(logits.detach(), given, reduction="none") for logits in outputs]
        *losses, weights = self.world.gather(torch.stack([*losses, self.probe.weights(batch)], 1)).unbind(1)
        kept = torch.stack([smallest(loss, weights > 0, 1 - forgotten) for loss in losses])
        # Rescale the kept samples' weights, so that each network's loss stays a mean.
        shares = kept * weights * (weights > 0).sum() / kept.sum(1, keepdim=True).clamp(min=1)
        own = shares.chunk(self.world.size, 1)[self.world.rank]
        return *outputs, own[1], own[0], forgotten  # swapped: each network trains on the other's selection

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        (first, second, first_weights, second_weights, forgotten) = outputs
        given = self.given[batch.ids]
        loss = cross_entropy(first, given, first_weights) + cross_entropy(second, given, second_weights)
        terms = {"loss": loss, "forget_rate": forgotten * batch.weights.sum()}
        if self.settings.coteaching.noise_rate is None:
            terms["noise_rate"] = self.noise.value() * batch.weights.sum()
        return terms
