"""`fastnoisy.corrections`: a stage for `webdataset` pipelines, which applies a label version to the tars' samples."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import SPLITS, digest_of
from fastnoisy.shards.tar_writing import HEADER_BYTES
from fastnoisy.storage.urls import PathLike

_TAR_NAME = re.compile(rf"(?:{'|'.join(SPLITS)})-\d+\.tar")


class Corrections:
    def __init__(self, dataset: Dataset, with_unlabelled: bool) -> None:
        self.classes = dataset.classes
        """The names of the class numbers that the stage gives."""
        self._dataset = dataset
        self._digests = dataset.digests
        self._labels = dataset.labels.best()
        self._is_kept = np.zeros(len(dataset), bool)
        for split in SPLITS:
            self._is_kept[dataset.labelled(split, with_unlabelled=with_unlabelled)] = True
        self._shards = {shard["name"]: number for number, shard in enumerate(dataset.manifest["shards"])}
        self._first_ids = np.searchsorted(dataset.shard, np.arange(len(self._shards) + 1))
        self._ids_by_key: dict[str, int] = {}
        """Of the samples whose tar has their image more than once."""

    def __call__(self, samples: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for sample in samples:
            number = self._id_of(sample)
            if self._is_kept[number]:
                yield sample | {"cls": b"%d" % self._labels[number], "__id__": number}

    def _id_of(self, sample: dict[str, Any]) -> int:
        """The index does not hold the keys in the tars, so a sample is found by its tar and its image's digest."""
        image = sample.get("jpg", sample.get("png")) if isinstance(sample, dict) else None
        if not isinstance(image, bytes):
            raise FastnoisyError(
                "The corrections need the samples as the tars have them. Put the stage before decode()."
            )
        names = _TAR_NAME.findall(sample["__url__"])
        if names and (shard := self._shards.get(names[-1])) is not None:
            first, end = self._first_ids[shard : shard + 2]
            ids = (first + np.flatnonzero(self._digests[first:end] == digest_of(image))).tolist()
            if len(ids) == 1:
                return ids[0]
            if sample["__key__"] not in self._ids_by_key:
                self._ids_by_key |= {self._key_in_tar(number): number for number in ids}
            if ids and sample["__key__"] in self._ids_by_key:
                return self._ids_by_key[sample["__key__"]]
        raise FastnoisyError(
            f"The sample {sample['__key__']} of {sample['__url__']} is not in {self._dataset.folder}. "
            "Read that data set's own tars, under their own names."
        )

    def _key_in_tar(self, number: int) -> str:
        dataset = self._dataset
        header = dataset.reader.read(
            int(dataset.shard[number]), int(dataset.offset[number]) - HEADER_BYTES, HEADER_BYTES
        )
        return header.tobytes().partition(b".")[0].decode()


def corrections(data: PathLike, *, with_unlabelled: bool = False, label_version: int | None = None) -> Corrections:
    """Return a stage for `WebDataset(...).compose(stage)`, to come before `decode`.

    It gives each sample its current label as `cls` and its id as `__id__`. It passes over the samples that are dropped,
    junk or a leak, and the unlabelled ones unless `with_unlabelled` keeps them with the label -1.
    """
    return Corrections(Dataset(data, label_version), with_unlabelled)
