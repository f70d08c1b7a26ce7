"""A method's services in a dry run: each pass over the images is timed on a few batches, and returns stand-ins."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from fastnoisy.features import Encoder, Features
from fastnoisy.features.store import encode, missing_ids
from fastnoisy.loading.order import evaluation_plans
from fastnoisy.training.evaluation import Evaluator, classifier_pass
from fastnoisy.training.job import Job
from fastnoisy.training.ledger import START_UP, TEACHER, Ledger
from fastnoisy.training.run_state import RunState
from fastnoisy.training.services import LoopServices
from fastnoisy.training.stand_ins import STUDENT_SEPARATION, TEACHER_SEPARATION, StandInFeatures, StandIns
from fastnoisy.training.timing import Pace

_MOST_TIMED_IMAGES = 20_000
"""For each rank. It is more than a GPU takes in the time of a trial."""


class DryServices(LoopServices):
    def __init__(self, job: Job, evaluator: Evaluator, state: RunState, ledger: Ledger) -> None:
        super().__init__(evaluator, state, lambda: 0)
        self._job = job
        self._ledger = ledger
        self._watch = ledger.watch
        self._paces: dict[int, tuple[Pace, int]] = {}
        """For each image size, the pace for an image on one rank, and the images in a batch."""
        self.stage = START_UP
        """The stage that a method's passes are entered under."""

    def logits(self, ids: np.ndarray) -> torch.Tensor:
        return self._outputs(ids, self._job.method.classes)

    def features(self, ids: np.ndarray) -> torch.Tensor:
        return self._outputs(ids, self._job.method.module.backbone.features)

    def stored_features(self, encoder: Encoder, ids: np.ndarray) -> Features:
        """Only the images that the store lacks cost time."""
        job = self._job
        with self._watch.paused():
            with self._ledger.measuring(TEACHER):
                missing = missing_ids(job.dataset, ids, encoder, job.world)
            if len(missing):
                batches = encode(job.dataset, missing, encoder, job.world)
                pace = self._watch.pace(len(batch_ids) * job.world.size for batch_ids, _, _ in batches)
                self._ledger.add(TEACHER, pace.of(len(missing)), len(missing))
            width = job.world.collect(lambda: encoder.backbone.features)[0]
            stand_ins = StandIns(job.labels, job.method.classes, width, TEACHER_SEPARATION, torch.device("cpu"))
        return StandInFeatures(ids, self.device, stand_ins)

    def count_pass(self, stage: str, images: int) -> None:
        """Enter the time of an inference pass at the present image size."""
        size = self._state.position.image_size or self._job.method.module.backbone.image_size
        if size not in self._paces:
            self._paces[size] = self._time_pass(stage, size)
        pace, batch = self._paces[size]
        on_busiest_rank = max(math.ceil(images / self.cluster.size), min(images, batch))
        self._ledger.add(stage, pace.of(on_busiest_rank), images)

    def _outputs(self, ids: np.ndarray, width: int) -> torch.Tensor:
        job = self._job
        with self._watch.paused():
            self.count_pass(f"{self.stage}, forward only", len(ids))
            rows = StandIns(job.labels, job.method.classes, width, STUDENT_SEPARATION, self.device).rows(ids)
        return self.cluster.sum(rows).div_(self.cluster.size)  # the ranks exchange real outputs in the same way

    def _time_pass(self, stage: str, size: int) -> tuple[Pace, int]:
        """Every pass folds the network anew, but only the first at a size also compiles and picks its kernels."""
        start = self._watch.now()
        batch = next(self._batches(size))
        first = self._watch.since(start)
        pace = self._watch.pace(self._batches(size))
        self._ledger.add(stage, first - pace.of(batch))
        return pace, batch

    def _batches(self, size: int) -> Iterator[int]:
        """Classify images, and yield the size of each batch."""
        job = self._job
        loader = self._evaluator.loader
        ids = job.used_ids[: _MOST_TIMED_IMAGES * job.world.size]
        job.method.module.eval()
        network = classifier_pass(job.method.module, loader.decoder.pixels.dtype)
        for batch in loader.batches(evaluation_plans(job.dataset, ids, job.settings, size, job.world)):
            yield len(network(batch.images))
