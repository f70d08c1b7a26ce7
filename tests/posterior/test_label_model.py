"""Junk, unlabelled samples, rare classes, several views and the linear head, on clusters whose truth is known."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from fastnoisy.auditing.ranking import rank_labels
from fastnoisy.posterior import Beliefs, Samples, choose_fitted, fit_label_model, fit_linear_head, fit_pooled, folds
from fastnoisy.posterior.evidence import Placed
from fastnoisy.posterior.neighbours import choose_voters
from fastnoisy.posterior.rounds import Rounds
from fastnoisy.posterior.space import fit_space
from fastnoisy.posterior.targets import first_targets
from fastnoisy.shards.labels import Labels
from tests.posterior.test_posterior import clusters, symmetric


def labels_of(given, **states):
    return Labels(given, np.full(len(given), -1), **states)


def samples_of(features, given, **states):
    return Samples.of(features, np.arange(len(given)), labels_of(given, **states))


def posterior(features, given, classes, **states):
    samples = samples_of(features, given, **states)
    return fit_label_model(samples, classes).posterior(samples)


def accuracy(beliefs, truth):
    return (beliefs.likeliest().numpy() == truth).mean()


def test_junk_is_found_with_nobody_marking_any():
    looks = np.append(np.arange(1600) % 5, 5 + np.arange(400) % 4)
    is_junk = looks >= 5
    given = np.append(symmetric(looks[:1600], 0.2), np.random.default_rng(2).integers(5, size=400))
    features = clusters(looks, 0.7)
    ranking = rank_labels(lambda ids: [(ids, features[ids])], labels_of(given), 5)
    assert roc_auc_score(is_junk[ranking.ids], ranking.junk_probability) > 0.97
    assert ranking.junk_probability.mean() == pytest.approx(0.2, abs=0.04)
    assert ranking.noise_rate == pytest.approx((given != looks).mean(), abs=0.03)


def test_no_junk_is_found_where_there_is_none_and_a_fit_repeats_exactly():
    truth = np.arange(1500) % 5
    first, second = (posterior(clusters(truth), symmetric(truth, 0.4), 5) for _ in range(2))
    assert first.junk().mean() < 0.005
    assert torch.equal(first.values, second.values)


def test_known_junk_is_certain_and_shows_what_other_junk_looks_like():
    looks = np.arange(900) % 4
    is_known = (looks == 3) & (np.arange(900) < 600)
    is_unlabelled = (looks == 3) & ~is_known
    given = np.where(looks == 3, -1, looks)
    junk = posterior(clusters(looks, 0.8), given, 3, junk=is_known, unlabelled=is_unlabelled).junk().numpy()
    assert (junk[is_known] == 1).all()
    assert junk[is_unlabelled].mean() > 0.9
    assert junk[looks != 3].mean() < 0.02


def test_unlabelled_samples_get_a_class_and_are_never_flagged():
    truth = np.arange(1500) % 5
    given = np.where(np.arange(1500) < 300, symmetric(truth, 0.3), -1)
    features = clusters(truth, 0.6)
    ranking = rank_labels(lambda ids: [(ids, features[ids])], labels_of(given, unlabelled=given < 0), 5)
    is_unlabelled = given[ranking.ids] < 0
    assert is_unlabelled.sum() == 1200
    assert (ranking.suggested == truth[ranking.ids])[is_unlabelled].mean() > 0.9
    assert not ranking.error_probability[is_unlabelled].any()
    assert ranking.noise_rate == pytest.approx((given != truth)[:300].mean(), abs=0.04)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_class_a_hundred_times_smaller_is_kept(noise):
    truth = np.repeat(np.arange(4), [1500, 400, 100, 15])
    beliefs = posterior(clusters(truth, 0.8), symmetric(truth, noise), 4)
    assert (beliefs.likeliest().numpy() == 3)[truth == 3].mean() >= 0.8


def test_features_that_say_nothing_doubt_no_label():
    truth = np.arange(1000) % 5
    beliefs = posterior(clusters(truth, 0), truth, 5)
    assert beliefs.of(torch.tensor(truth)).min() > 0.9


def test_a_poor_view_is_overruled_and_costs_nothing():
    truth = np.arange(1200) % 5
    given = symmetric(truth, 0.4)
    good = samples_of(clusters(truth), given)
    poor = samples_of(clusters(truth, 0, width=600, seed=5), given)
    model = fit_pooled([poor, good], 5)
    assert sum(model.shares) == pytest.approx(1)
    assert model.shares[1] > 0.8
    alone = fit_label_model(good, 5).posterior(good)
    assert accuracy(model.posterior([poor, good]), truth) > accuracy(alone, truth) - 0.015


def test_a_chain_never_learns_from_its_hidden_fold():
    truth = np.arange(400) % 4
    samples = samples_of(clusters(truth), truth)
    space = fit_space(samples.features)
    points = space.points(samples.features)
    placed = [Placed(points, choose_voters(space, points, samples.folds).nearest(points, samples.folds))]
    changed = samples._replace(given=torch.where(samples.folds == 0, 0, samples.given))
    one, other = (Rounds(placed, own, 4).first(first_targets(own, 4)).experts.heads[0] for own in (samples, changed))
    assert torch.equal(one.weight[0], other.weight[0])
    assert not torch.equal(one.weight[1], other.weight[1])


def test_a_large_group_is_fitted_whole_and_labels_come_before_unlabelled_samples(monkeypatch):
    monkeypatch.setattr(folds, "_FITTED", 150)
    given = np.where(np.arange(1000) < 100, 0, -1)
    copies = np.maximum(np.arange(1000), 9)
    labels = labels_of(given, unlabelled=given < 0, read_copies=lambda: copies, read_groups=lambda: copies // 500)
    fitted = choose_fitted(np.arange(1000), labels, 2, seed=0)
    assert len(fitted) == 150
    assert (fitted < 100).sum() == 91


def test_the_linear_head_is_calibrated_on_raw_features_and_ignores_junk():
    truth = np.arange(2000) % 4
    features = 50 + 20 * clusters(truth, 0.35).float()
    is_junk = torch.arange(1000) < 300
    targets = Beliefs(torch.tensor(truth[:1000]).masked_fill(is_junk, 0)[:, None], (~is_junk).float()[:, None])
    weight, bias = fit_linear_head(features[:1000], targets, 4)
    confidence, predicted = (features[1000:] @ weight.T + bias).softmax(1).max(1)
    right = (predicted.numpy() == truth[1000:]).mean()
    assert right > 0.8
    assert float(confidence.mean()) == pytest.approx(right, abs=0.08)


def test_wrong_labels_are_found_among_many_small_classes():
    truth = np.arange(2400) % 300
    given = np.where(np.random.default_rng(0).random(2400) < 0.15, (truth + 1) % 300, truth)
    features = clusters(truth, 2.0)
    ranking = rank_labels(lambda ids: [(ids, features[ids])], labels_of(given), 300)
    assert ranking.noise_rate == pytest.approx((given != truth).mean(), abs=0.04)
    assert (ranking.flagged == (given != truth)[ranking.ids]).mean() > 0.95
