"""The paths that only large jobs take, against plain arithmetic and against the paths of small jobs."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score

from fastnoisy.auditing.label_issues import find_label_issues
from fastnoisy.auditing.limits import check_size
from fastnoisy.auditing.matrices import matrix_parts
from fastnoisy.auditing.near_duplicates import find_near_duplicates
from fastnoisy.auditing.sketches import sketch_samples
from fastnoisy.errors import FastnoisyError
from fastnoisy.models.confusion import Confusion
from fastnoisy.posterior import choose_fitted, fit_label_model
from fastnoisy.posterior.evidence import CANDIDATES, choose_candidates
from fastnoisy.posterior.heads import Heads
from fastnoisy.posterior.largest import largest
from fastnoisy.posterior.neighbours import Neighbours, choose_voters
from fastnoisy.posterior.space import fit_space
from fastnoisy.posterior.targets import Targets
from fastnoisy.posterior.trust import _Pattern
from fastnoisy.shards import sides
from fastnoisy.shards.labels import Labels
from tests.posterior.test_label_model import samples_of
from tests.posterior.test_posterior import clusters, rank, symmetric

SEEDS = st.integers(0, 99)


def randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=25)
@given(width=st.integers(30, 3000), count=st.integers(0, 30), seed=SEEDS)
def test_the_largest_values_are_those_of_topk(width, count, seed):
    values = randn(seed, 4, width).round(decimals=1)  # with ties
    found, columns = largest(values, count)
    assert torch.equal(found.sort(descending=True).values, values.topk(count).values)
    assert torch.equal(values.gather(1, columns), found)
    assert all(len(set(row)) == count for row in columns.tolist())


@settings(max_examples=25)
@given(classes=st.sampled_from([33, 40, 2000]), labels=st.tuples(*[st.integers(-1, 32)] * 2), seed=SEEDS)
def test_the_candidates_are_the_labels_the_likeliest_others_a_stand_in_and_junk(classes, labels, seed):
    logits = randn(seed, 1, classes)
    candidates = choose_candidates(logits, *torch.tensor(labels)[:, None])[0].tolist()
    logits[0, [label for label in labels if label >= 0]] = torch.inf
    assert set(candidates[:-2]) == set(logits[0].topk(CANDIDATES - 1).indices.tolist())
    assert len(set(candidates)) == CANDIDATES + 1
    assert candidates[-1] == classes


def test_a_shortlist_gets_the_logits_and_the_votes_that_all_classes_would():
    heads = Heads(randn(0, 2, 1500, 8), randn(1, 2, 1500))
    points = randn(2, 20, 8)
    shortlist = randn(3, 20, 60).argsort(1)[:, :33]
    torch.testing.assert_close(heads.logits_of(points, 1, shortlist), heads.logits(points, 1).gather(1, shortlist))
    neighbours = Neighbours(torch.randint(100, (20, 30)), torch.rand(20, 30))
    targets = Targets(torch.randint(60, (100,)), torch.rand(100))
    torch.testing.assert_close(neighbours.votes(targets, shortlist, 1500), neighbours.votes(targets, shortlist, 60))


@settings(max_examples=10)
@given(classes=st.integers(2, 12), seed=SEEDS)
def test_patterns_multiply_as_dense_ones_do(classes, seed):
    def dense_pattern(counts):
        expected = torch.outer(counts.sum(1), counts.sum(0)).fill_diagonal_(0)
        return (counts - expected * counts.sum() / expected.sum().clamp(min=1e-9)).flatten()

    tables = [table.fill_diagonal_(0) for table in randn(seed, 2, classes, classes).double().relu()]
    one, other = (_Pattern.of(Confusion.of_rows([table])) for table in tables)
    torch.testing.assert_close(one.dot(other), dense_pattern(tables[0]) @ dense_pattern(tables[1]))


@settings(max_examples=20)
@given(unlabelled_share=st.sampled_from([0, 0.5, 0.95, 1]), at_a_time=st.integers(20, 600), seed=SEEDS)
def test_the_fitted_samples_are_those_that_one_sort_of_all_would_give(unlabelled_share, at_a_time, seed):
    rng = np.random.default_rng(seed)
    ids = np.arange(500)
    is_unlabelled = rng.random(500) < unlabelled_share
    labels = np.where(is_unlabelled, -1, ids % 2)
    verified = np.where(rng.random(500) < 0.3, labels, -1)
    order = np.lexsort((sides.lots(ids, seed, "posterior"), is_unlabelled))
    expected = [*order[:80], *order[80:][verified[order[80:]] >= 0][:40]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastnoisy.posterior.folds._FITTED", 80)
        patch.setattr("fastnoisy.posterior.folds._IDS_AT_A_TIME", at_a_time)
        fitted = choose_fitted(ids, Labels(labels, verified, unlabelled=is_unlabelled), 2, seed)
    assert fitted.tolist() == sorted(expected)


def test_the_fitted_samples_get_the_posterior_that_the_model_gives_them():
    truth = np.arange(400) % 4
    samples = samples_of(clusters(truth), symmetric(truth, 0.3))
    model = fit_label_model(samples, 4)
    torch.testing.assert_close(model.fitted.values, model.posterior(samples).values)


@pytest.mark.parametrize("folds", [torch.arange(2000) % 5, torch.zeros(2000, dtype=torch.long)])
def test_districts_give_near_neighbours_and_none_of_a_sample_s_own_fold(folds):
    features = clusters(np.arange(2000) % 7, 1.0)
    space = fit_space(features)
    points = space.points(features)
    exact, found = (choose_voters(space, points, folds, by_district=by).nearest(points, folds) for by in (False, True))
    assert not found.weights[folds[found.rows] == folds[:, None]].any()
    assert (found.rows[:, :, None] == exact.rows[:, None]).any(2).float().mean() > 0.9


def test_the_paths_for_many_classes_rank_as_the_plain_ones(monkeypatch):
    truth = np.arange(1500) % 60
    features = clusters(truth, 0.7)
    labels = symmetric(truth, 0.3)
    plain = average_precision_score(labels != truth, rank(features, labels)[0])
    monkeypatch.setattr("fastnoisy.models.confusion.EXACT_UP_TO", 0)
    monkeypatch.setattr("fastnoisy.posterior.rounds._SHORTLIST_ABOVE", 0)
    assert average_precision_score(labels != truth, rank(features, labels)[0]) == pytest.approx(plain, abs=0.005)


def test_wrong_labels_are_found_in_200_of_100_000_classes(monkeypatch):
    monkeypatch.setattr("fastnoisy.posterior.selection._MOST_ROUNDS", 1)
    truth = np.arange(2000) % 200
    labels = symmetric(truth, 0.2)
    _, flagged, _, _ = rank(clusters(truth, 4.0, width=12), 500 * labels, classes=100_000)
    assert f1_score(labels != truth, flagged) > 0.9


def test_too_much_is_refused_at_once(monkeypatch):
    with pytest.raises(FastnoisyError, match="up to 100,000 classes, not 100,001"):
        find_label_issues(np.arange(100_001), features=np.zeros((100_001, 1)))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=4e9))
    check_size(10_000_000, 14)
    check_size(440_000, 21_841)
    with pytest.raises(FastnoisyError, match=r"needs over 10 GB .* has 4 GB"):
        check_size(100_000_000, 14)


@pytest.mark.parametrize("width", [32, 100, 384])
def test_near_duplicates_are_those_of_a_full_comparison_among_the_ids(width):
    features = randn(0, 600, width).numpy()
    features[400:500] = features[:100] + 0.05 * randn(1, 100, width).numpy()
    features[590:] = features[589]
    ids = np.arange(10, 600)
    pairs, similarity = find_near_duplicates(sketch_samples(partial(matrix_parts, features), ids, 600), ids)
    expected = {(row, row + 400) for row in range(10, 100)} | {(row, row + 1) for row in range(589, 599)}
    assert set(map(tuple, pairs.tolist())) == expected
    assert (np.diff(similarity) <= 0).all()
