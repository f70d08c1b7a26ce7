"""The interface between a method and the training loop.

One step is `before`, one forward pass of `module`, `between`, one scalar loss and one backward pass. `module` and
`loss` may be compiled, so they must not read a tensor's value on the host or change Python state.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import nn

from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.features import Encoder, Features
from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.models.acceleration import Acceleration
from fastnoisy.models.backbone import Backbone
from fastnoisy.models.classifier import Classifier
from fastnoisy.settings import Settings
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels
from fastnoisy.storage.arrays import converted

Tensors = tuple[torch.Tensor, ...]

VERIFIED_FOR_EACH_CLASS = 5
"""Fewer verified samples do not stand for the data."""
_LEAST_CLEAN_SHARE = 0.005
"""Of train. At the default `clean_ratio`, each sample of a smaller stream would come over 100 times in an epoch."""


@dataclass(frozen=True)
class Stage:
    """A part of a run with its own learning-rate cycle."""

    name: str
    epochs: int
    lr_scale: float = 1.0
    restore: str | None = None
    """Start from the weights that ended the stage of this name, or from those that were "best" on val."""
    progressive: bool | None = None
    """Whether the image size grows within this stage. If unset, --progressive lets it grow over the whole run."""


class SideModel(Protocol):
    def step(self, loss: torch.Tensor) -> None:
        """Update the side model on the gradient of `loss`, averaged over the ranks."""


class Services(Protocol):
    """What the loop does for a method. Every rank must make the same calls."""

    device: torch.device
    cluster: World
    """This rank's place among the others, and the collectives."""

    def side_model(self, name: str, lr: float) -> SideModel:
        """Give `method.extras[name]` an optimizer of its own, which is checkpointed."""

    def logits(self, ids: np.ndarray) -> torch.Tensor:
        """Return the classifier's logits for these sorted ids, in evaluation mode and on every rank."""

    def features(self, ids: np.ndarray) -> torch.Tensor:
        """Return the backbone's features, likewise."""

    def stored_features(self, encoder: Encoder, ids: np.ndarray) -> Features:
        """Return a frozen encoder's features of these sorted ids. They are computed once, and a signal loses none."""

    def keep(self, name: str) -> None:
        """Remember the present weights. They are checkpointed."""

    def restore(self, name: str) -> None:
        """Go back to weights that were kept."""

    def assign(self, weights: dict[str, torch.Tensor]) -> None:
        """Overwrite some of `method.module`'s weights, by name."""


class Method(ABC):
    uses_verified: ClassVar[bool] = False
    """Without it, the verified labels are hidden from the method."""
    uses_teacher: ClassVar[bool] = False
    """Whether `--teacher` applies."""
    is_calibrated: ClassVar[bool] = False
    """Whether a trained run's logits are divided by a temperature that is fitted on val."""
    reads_given_label: ClassVar[bool] = False
    """Whether `predict_with_label` does more than ignore the label."""
    replayable: ClassVar[bool] = False
    """Whether an epoch's steps may be replayed from one CUDA graph. It is not inherited.

    Within an epoch, `module`, `between` and `loss` must then run the same operations with the same Python values, and
    change only tensors of `module`, `extras` and `state`. `start_step` still runs, and writes its schedule to tensors.
    """

    def __init__(self, settings: Settings, backbone: Backbone, classes: int) -> None:
        """Build the networks. Evaluation does this too, with no labels."""
        self.settings = settings
        self.classes = classes
        self.module = self.build_module(backbone)
        """What the engine trains and shards."""
        self.extras = nn.ModuleDict()
        """Other networks, which are saved with the weights and must be equal on all ranks."""
        self.state = nn.Module()
        """Buffers and tables that only training needs. They are checkpointed, and must be equal on all ranks."""
        self.acceleration = Acceleration()

    def build_module(self, backbone: Backbone) -> Classifier:
        return Classifier(backbone, self.classes)

    @classmethod  # noqa: B027
    def check(cls, labels: Labels, classes: int) -> None:
        """Raise FastnoisyError if the training labels cannot serve this method."""

    @abstractmethod
    def prepare(self, labels: Labels, services: Services) -> None:
        """Get ready to train. `labels` has the training samples' labels and no others. Saved state is loaded later."""

    def stages(self) -> list[Stage]:
        return [Stage("train", self.settings.epochs)]

    @abstractmethod
    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        """Return the streams of an epoch, counted from 0 over all stages. With none it takes no step.

        A resumed epoch calls this again.
        """

    def start_step(self, progress: float) -> None:  # noqa: B027
        """Follow a schedule. `progress` goes from 0 to 1 over the run."""

    def before(self, batch: Batch) -> Batch:
        """Give a batch its `targets`, or mix its images, outside the compiled or replayed graph."""
        return batch

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        """Step side models, outside the compiled graph, and return what `loss` gets."""
        return outputs

    @abstractmethod
    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        """Return scalars to log, each weighted by `batch.weights`. The one called "loss" is minimised."""

    def end_step(self) -> None:  # noqa: B027
        """Act after the optimizer has updated the weights."""

    def end_epoch(self, epoch: int, services: Services) -> None:  # noqa: B027
        """Act before the epoch's validation and checkpoint."""

    def teacher_head(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """After training, return the weight and bias of a linear classifier on the teacher's features."""
        return None

    def predict_with_label(self, logits: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        return logits

    def remember(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Add a tensor to `state`, and return it. Change it in place."""
        self.state.register_buffer(name, tensor)
        return tensor

    def clean_set(self, labels: Labels) -> np.ndarray:
        """Return the verified ids that can make a stream of their own, or none. Reviewed suspects are left out."""
        if labels.holds_out_by_id:
            return labels.with_verified()
        ids = labels.without_reviewed().with_verified()
        samples = len(labels.with_any())
        enough = min(max(VERIFIED_FOR_EACH_CLASS * self.classes, _LEAST_CLEAN_SHARE * samples), samples / 2)
        return ids if len(ids) >= enough else ids[:0]

    def main_stream(self, ids: np.ndarray) -> Stream:
        return Stream(ids, min(self.settings.global_batch, len(ids)))

    def second_stream(self, ids: np.ndarray, main: Stream, ratio: float | None = None) -> Stream:
        """Return a stream that cycles through `ids`, at `ratio` or `clean_ratio` images to one of the main stream."""
        batch_size = max(1, round((ratio or self.settings.clean_ratio) * main.batch_size))
        return Stream(ids, batch_size, draws=max(1, len(main.ids) * batch_size // main.batch_size))


class GivenLabelMethod(Method):
    """A method whose one stream is the samples with a given label. `self.given[batch.ids]` are a batch's labels."""

    @classmethod
    def check(cls, labels: Labels, classes: int) -> None:
        if labels.given.max() == ABSENT:
            raise FastnoisyError(
                "This method trains on given labels, and the training samples have none. "
                "Use --method auto, or shard the table again with --label-column true_label."
            )

    def prepare(self, labels: Labels, services: Services) -> None:
        self.ids = labels.with_given()
        if services.device.type == "cpu":
            self.given = torch.from_numpy(converted(labels.given, np.int64))  # the node's ranks share it
        else:
            self.given = torch.tensor(labels.given, device=services.device).long()

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        return [self.main_stream(self.ids)]


def unbiased(labels: Labels) -> Labels:
    """Hide the reviewed samples' verified labels, except from a run that began by using them."""
    return labels if labels.holds_out_by_id else labels.without_reviewed()


def entropy(logits: torch.Tensor) -> torch.Tensor:
    """Return the entropy of each row's softmax."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def one_hot(labels: torch.Tensor, classes: int) -> torch.Tensor:
    """Return fp32 rows, of zeros for an absent label. Unlike torch's, it never reads the labels on the host."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)).float()


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return the weighted sum of the rows' losses. Targets are class numbers or distributions."""
    targets = targets if targets.is_floating_point() else targets.long()
    return (nn.functional.cross_entropy(logits, targets, reduction="none") * weights).sum()
