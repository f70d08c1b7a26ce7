"""`find_label_issues` on arrays."""

import numpy as np
import pytest

from fastnoisy.auditing.label_issues import find_label_issues
from fastnoisy.errors import FastnoisyError
from tests.posterior.test_posterior import clusters

TRUTH = np.arange(300) % 3
GIVEN = np.where(np.arange(300) < 20, (TRUTH + 1) % 3, TRUTH)
FEATURES = clusters(TRUTH, 1.5).numpy()
PROBABILITIES = 0.05 + 0.85 * np.eye(3)[TRUTH]


@pytest.mark.parametrize("source", [{"features": FEATURES.tolist()}, {"probabilities": PROBABILITIES}])
def test_strings_with_unlabelled_samples_come_back_in_order(source):
    names = np.array(["ant", "bee", "cat"])
    labels = [*names[GIVEN[:-4]], None, "", -1, float("nan")]
    issues = find_label_issues(labels, **source)
    assert np.flatnonzero(issues["flagged"]).tolist() == list(range(20))
    assert (issues["suggested_label"] == names[TRUTH]).all()
    assert not issues["error_probability"][-4:].any()
    assert issues["junk_probability"].max() < 0.01


def test_integers_need_not_be_consecutive():
    issues = find_label_issues(1000 * GIVEN + 7, features=FEATURES)
    assert (issues["suggested_label"] == 1000 * TRUTH + 7).all()


@pytest.mark.parametrize(
    ("labels", "source", "message"),
    [
        (GIVEN, {}, "exactly one"),
        (GIVEN, {"features": FEATURES, "probabilities": PROBABILITIES}, "exactly one"),
        (GIVEN, {"features": FEATURES[1:]}, "each of the 300 samples"),
        (GIVEN, {"features": FEATURES[:, 0]}, "its shape is"),
        (GIVEN, {"features": np.where(np.arange(300)[:, None] == 7, np.nan, FEATURES)}, "Row 7 of features has NaN"),
        ([0, 1], {"features": [[1], [1, 2]]}, "rows of one length"),
        ([0, 1], {"features": [["a"], ["b"]]}, "matrix of numbers"),
        (GIVEN, {"probabilities": np.log(PROBABILITIES)}, "apply a softmax"),
        (GIVEN + 1, {"probabilities": PROBABILITIES}, "from 0 to 2"),
        (["a", "b"], {"probabilities": PROBABILITIES[:2]}, "3 columns"),
        (np.eye(3)[GIVEN], {"features": FEATURES}, "one-hot"),
        (["a", 1], {"features": FEATURES[:2]}, "all strings or all integers"),
        ([0.5, 1], {"features": FEATURES[:2]}, "all strings or all integers"),
        ([-1, None], {"features": FEATURES[:2]}, "No sample has a label"),
        ([4, 4], {"features": FEATURES[:2]}, "only one"),
    ],
)
def test_bad_input_is_named(labels, source, message):
    with pytest.raises(FastnoisyError, match=message):
        find_label_issues(labels, **source)
