"""The figures of `eval` against scikit-learn's, or against their definitions written out plainly."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

from fastnoisy import FastnoisyError
from fastnoisy.reports import measures
from fastnoisy.reports.slices import MOST_VALUES, Slices
from fastnoisy.training.predictions import Predictions, wilson_interval

CLASSES = list("abcdef")
ROWS = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 4), st.sampled_from([0.2, 0.5, 0.51, 0.75, 0.99, 1.0])),
    min_size=1,
    max_size=40,
)


def predictions_of(rows):
    truth, predicted, confidence = map(np.array, zip(*rows, strict=True))
    return Predictions(np.arange(len(rows)), truth, predicted, confidence=confidence)


@given(ROWS)
def test_precision_recall_and_f1_are_scikit_learns(rows):
    found = predictions_of(rows)
    keys = ("precision", "recall", "f1")
    expected = precision_recall_fscore_support(found.truth, found.predicted, labels=range(6), zero_division=np.nan)
    table = measures.by_class(found, CLASSES)
    for key, values in zip(keys, expected, strict=False):
        assert [row[key] for row in table.values()] == pytest.approx([None if np.isnan(v) else v for v in values])
    expected = precision_recall_fscore_support(
        found.truth, found.predicted, labels=np.unique(found.truth), average="macro", zero_division=0
    )
    assert [measures.macro_averages(found)[f"macro_{key}"] for key in keys] == pytest.approx(expected[:3])


def test_the_calibration_error_weighs_each_bins_gap_by_its_samples():
    overconfident = [(0, 0, 1.0)] * 6 + [(0, 1, 0.96)] * 2
    underconfident = [(0, 0, 0.5)] * 2
    error = measures.calibration_error(predictions_of(overconfident + underconfident))
    assert error == pytest.approx(0.8 * (0.99 - 0.75) + 0.2 * 0.5)


@given(ROWS, st.sampled_from([0.1, 0.3, 0.5, 1.0]))
def test_a_threshold_is_the_lowest_that_reaches_the_precision(rows, wanted):
    found = predictions_of(rows)
    kept = {threshold: found.right[found.confidence >= threshold] for threshold in set(found.confidence)}
    enough = {
        "measured": [threshold for threshold, right in kept.items() if right.mean() >= wanted],
        "cautious": [
            threshold for threshold, right in kept.items() if wilson_interval(right.sum(), len(right))[0] >= wanted
        ],
    }
    coverage = measures.Coverage(found)
    chosen = coverage.thresholds_for(wanted)
    for name, thresholds in enough.items():
        assert (chosen[name] or {}).get("threshold") == min(thresholds, default=None)
    curve = coverage.curve(10)
    assert curve[-1]["coverage"] == 1
    for row in curve:
        right = kept[row["threshold"]]
        assert (row["coverage"], row["accuracy"]) == pytest.approx((len(right) / len(rows), right.mean()))


def test_confusions_and_mistakes_come_worst_first():
    found = predictions_of([(0, 0, 1.0), (0, 1, 0.6), (2, 1, 0.9), (2, 1, 0.7), (2, 2, 0.5), (2, 2, 0.5)])
    assert measures.commonest_confusions(found, CLASSES, 1) == [
        {"label": "c", "predicted": "b", "samples": 2, "share": 0.5}
    ]
    assert measures.worst_mistakes(found, 2).ids.tolist() == [2, 3]


def test_a_measurement_is_cut_into_ranges_and_whole_numbers_are_not():
    found = predictions_of([(0, int(number >= 90), 1.0) for number in range(103)])
    prices = pa.chunked_array([[f"{number}.5" for number in range(101)], [None, "nan"]])
    scores = Slices.of("price", prices).score(found)
    assert [row["samples"] for row in scores.values()] == [10] * 9 + [11, 2]
    assert [scores[name]["accuracy"] for name in ("80.5 to 90.5", "90.5 to 100.5", "")] == [1, 0, 0]
    assert len(Slices.of("seller", pa.chunked_array([list(map(str, range(103)))])).score(found)) == 103


def test_a_column_of_ids_is_refused():
    with pytest.raises(FastnoisyError, match="--by url would make 10,001 slices"):
        Slices.of("url", pa.chunked_array([[f"u{number}" for number in range(MOST_VALUES + 1)]]))
