"""`fastnoisy.Dataset`: one split as a map-style torch data set."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastnoisy.errors import FastnoisyError
from fastnoisy.loading.cpu_decoder import decode_sample
from fastnoisy.shards.dataset import Dataset as Shards
from fastnoisy.storage.urls import PathLike


class Dataset(torch.utils.data.Dataset):
    """Gives (image, label): an RGB PIL image, or what `transform` makes of it, and a place in `classes`.

    A sample's label is its verified or reviewed one if it has one, and otherwise the given one. Dropped and junk
    samples are left out, and so are unlabelled ones, unless `with_unlabelled` keeps them with the label -1.
    """

    def __init__(
        self,
        data: PathLike,
        split: str = "train",
        transform: Callable[[Image.Image], Any] | None = None,
        *,
        with_unlabelled: bool = False,
        label_version: int | None = None,
    ) -> None:
        self.shards = Shards(data, label_version)
        self.transform = transform
        self.classes = self.shards.classes
        self.label_version = self.shards.label_version
        self.ids = self.shards.labelled(split, with_unlabelled=with_unlabelled)
        """Each item's id in the whole data set, in rising order. No review or append changes an id."""
        if not len(self.ids):
            remedy = "Shard it with that split, or with --val-fraction and --test-fraction."
            if self.shards.labels.unlabelled[self.shards.split(split)].any():
                remedy = "Pass with_unlabelled=True for its unlabelled images."
            raise FastnoisyError(f"{self.shards.folder} has no labelled sample in {split}. {remedy}")

    @cached_property
    def labels(self) -> np.ndarray:
        """Each item's label."""
        return self.shards.labels.best(self.ids).astype(np.int64)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, item: int) -> tuple[Any, int]:
        return self.__getitems__([item])[0]

    def __getitems__(self, items: list[int]) -> list[tuple[Any, int]]:
        """A DataLoader asks for its whole batch here, which object storage then serves at once."""
        ids = [int(self.ids[item]) for item in items]
        pairs = []
        for item, sample, encoded in zip(items, ids, self.shards.read_many(ids), strict=True):
            image = Image.fromarray(decode_sample(self.shards, sample, encoded))
            pairs.append((image if self.transform is None else self.transform(image), int(self.labels[item])))
        return pairs

    @property
    def paths(self) -> list[str]:
        """Each item's path in the source."""
        return self.shards.keys(self.ids)

    def column(self, name: str) -> list[str | None]:
        """Return a column of the source as text, with a value for each item. An empty cell is None."""
        return self.shards.source_column(name).take(self.ids).to_pylist()
