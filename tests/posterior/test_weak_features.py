"""Features that hardly separate the classes, such as those of a network that trains from scratch."""

import numpy as np
import pytest

from tests.posterior.test_label_model import accuracy, posterior
from tests.posterior.test_posterior import clusters

TRUTH = np.arange(4000) % 10
# Each class has three modes, so that no linear head fits it well.
FEATURES = clusters(np.arange(4000) % 30, 0.7, 16) + clusters(TRUTH, 0.7, 16, seed=1)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_pair_flip_of_nearly_half_the_labels_is_undone(seed):
    given = np.where(np.random.default_rng(seed).random(len(TRUTH)) < 0.45, (TRUTH + 1) % 10, TRUTH)
    assert accuracy(posterior(FEATURES, given, 10), TRUTH) > 0.7


def test_right_labels_are_kept():
    assert accuracy(posterior(FEATURES, TRUTH, 10), TRUTH) > 0.98
