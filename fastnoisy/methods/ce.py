"""Cross-entropy on the given labels: the baseline that trusts them."""

import torch

from fastnoisy.batches import Batch, Stream
from fastnoisy.errors import FastnoisyError
from fastnoisy.methods.base import Method, Services, Stage, Tensors, cross_entropy
from fastnoisy.shards.labels import Labels


class CrossEntropy(Method):
    @classmethod
    def check(cls, labels: Labels, classes: int) -> None:
        if not len(labels.with_given()):
            raise FastnoisyError(
                "The method ce trains on given labels, and the training samples have none. "
                "Use --method dat, or shard the table again with --label-column true_label."
            )

    def prepare(self, labels: Labels, services: Services) -> None:
        self.ids, self.given = labels.with_given(), torch.tensor(labels.given, device=services.device)

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        return [self.main_stream(self.ids)]

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        return {"loss": cross_entropy(outputs[0], self.given[batch.ids], batch.weights)}
