"""The label posterior, on clusters whose truth is known."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score

from fastnoisy.auditing.near_duplicates import find_near_duplicates
from fastnoisy.auditing.ranking import rank_labels
from fastnoisy.auditing.sketches import sketch_samples
from fastnoisy.posterior import folds
from fastnoisy.shards.labels import Labels


def clusters(truth, spread=0.45, width=48, seed=0):
    rng = np.random.default_rng(seed)
    return torch.tensor(
        rng.normal(size=(truth.max() + 1, width))[truth] * spread + rng.normal(size=(len(truth), width))
    )


def symmetric(truth, rate, seed=1):
    rng, count = np.random.default_rng(seed), truth.max() + 1
    return np.where(rng.random(len(truth)) < rate, (truth + rng.integers(1, count, len(truth))) % count, truth)


def rank(features, given, verified=None, reviewed=None, classes=None):
    """Return the error probabilities, the flags and the suggestions by id, and the estimated noise rate."""
    labels = Labels(
        given, np.full(len(given), -1) if verified is None else verified, *([] if reviewed is None else [reviewed])
    )
    ranking = rank_labels(
        lambda ids: ((part, features[part]) for part in np.array_split(ids, min(3, len(ids)))),
        labels,
        classes or given.max() + 1,
    )
    assert (np.diff(ranking.error_probability) <= 0).all()
    back = np.argsort(ranking.ids)
    return (
        ranking.error_probability[back],
        ranking.flagged[back],
        ranking.suggested[back],
        ranking.noise_rate,
    )


@pytest.mark.parametrize(("classes", "spread"), [(5, 0.45), (100, 1.0)])
def test_probabilities_are_calibrated_and_rank_the_wrong_labels_first(classes, spread):
    truth = np.arange(4000) % classes
    given = symmetric(truth, 0.3)
    error, flagged, suggested, rate = rank(clusters(truth, spread), given)
    wrong = given != truth
    assert rate == pytest.approx(wrong.mean(), abs=0.03)
    assert average_precision_score(wrong, error) > 0.95
    assert f1_score(wrong, flagged) > 0.88
    assert (suggested == truth)[flagged].mean() > 0.85
    bins = (error * 5).astype(int).clip(max=4)
    assert np.abs(np.bincount(bins, error - wrong)).sum() / len(wrong) < 0.04


def test_clean_labels_are_left_alone_even_where_the_classes_overlap():
    truth = np.arange(4000) % 5
    _, flagged, _, rate = rank(clusters(truth, 0.3), truth)
    assert flagged.mean() < 0.02
    assert rate < 0.04


def test_a_class_whose_given_label_is_mostly_wrong():
    truth = np.arange(2000) % 4
    given = np.where((truth == 0) & (np.arange(2000) % 10 < 6), 1, truth)
    features, wrong = clusters(truth), given != truth
    alone = rank(features, given)[0]
    helped = rank(features, given, np.where(np.arange(2000) < 200, truth, -1))[0]
    assert 0.8 < average_precision_score(wrong[200:], alone[200:]) <= average_precision_score(wrong[200:], helped[200:])
    assert np.abs(helped - wrong)[200:].mean() < np.abs(alone - wrong)[200:].mean()


def test_a_lone_sample_and_a_class_that_is_never_predicted():
    truth = np.append(np.arange(600) % 3, 3)
    given = np.where(np.arange(601) < 20, 4, truth)  # class 4 has no look of its own, and class 5 no sample
    error, flagged, _, _ = rank(clusters(truth, 1.0), given, classes=6)
    assert np.isfinite(error).all()
    assert (flagged[:20].mean() > 0.7, flagged[20:].mean() < 0.02, flagged[-1]) == (True, True, False)


def test_reviewing_the_top_suspects_does_not_inflate_the_noise():
    truth = np.arange(3000) % 5
    features, given = clusters(truth), symmetric(truth, 0.2)
    before = rank(features, given)
    reviewed = before[0] >= np.sort(before[0])[-300]
    error, flagged, _, rate = rank(features, given, np.where(reviewed, truth, -1), reviewed)
    assert rate == pytest.approx((given != truth).mean(), abs=0.02)
    assert not flagged[reviewed].any()
    assert error[~reviewed].mean() == pytest.approx((given != truth)[~reviewed].mean(), abs=0.02)


def test_large_data_is_fitted_on_a_sample(monkeypatch):
    monkeypatch.setattr(folds, "_FITTED", 800)
    truth = np.arange(4000) % 5
    given = symmetric(truth, 0.3)
    assert average_precision_score(given != truth, rank(clusters(truth), given)[0]) > 0.93


@settings(max_examples=12)
@given(labels=st.lists(st.integers(0, 3), min_size=1, max_size=30), scale=st.sampled_from([0, 1e-4, 1, 1e4]))
def test_any_small_input_gives_probabilities(labels, scale):
    error, *_ = rank(scale * clusters(np.array(labels), width=6), np.array(labels), classes=4)
    assert ((error >= 0) & (error <= 1)).all()


def test_near_duplicates_are_found_among_many():
    features = torch.randn(20_000, 200)
    features[-200:] = features[:200] + 0.1 * torch.randn(200, 200)
    ids = np.arange(20_000)
    pairs, similarity = find_near_duplicates(sketch_samples(lambda ids: [(ids, features[ids])], ids, 20_000), ids)
    assert (pairs[:, 1] - pairs[:, 0] == 19_800).all()
    assert (len(pairs) >= 195, similarity.min() > 0.97) == (True, True)


@pytest.mark.parametrize("copies", [3, 10])
def test_copies_do_not_vouch_for_each_other(copies):
    truth = np.arange(2000) % 5
    features, given = clusters(truth, 0.25, width=384), np.where(np.arange(2000) < 40, (truth + 1) % 5, truth)
    originals = np.concatenate([np.arange(2000), np.arange(40).repeat(copies - 1)])
    labels = Labels(given[originals], np.full(len(originals), -1), read_groups=lambda: originals)
    ranking = rank_labels(lambda ids: [(ids, features[originals[ids]])], labels, 5)
    alone = np.flatnonzero(rank(features, given)[1])
    assert (alone < 40).sum() >= 38
    assert set(originals[ranking.ids[ranking.flagged]]) == set(alone)
