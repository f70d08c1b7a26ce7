"""The true labels that `--noise` hides. They score experiments; no method may import this module."""

import numpy as np

from fastnoisy.shards.dataset import Dataset


def oracle_labels(dataset: Dataset) -> np.ndarray:
    return dataset.labelling.renumber(dataset.column("oracle"))
