"""The sparse confusion matrix and its layer, against dense arithmetic."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastnoisy.models.bayes_expert import BayesExpert, upgrade_experts
from fastnoisy.models.confusion import EXACT_UP_TO, MOST_MISTAKES, Confusion
from fastnoisy.models.expert import Expert
from fastnoisy.randomness import draw_from_rows, uniform

CPU = torch.device("cpu")
MANY = EXACT_UP_TO + 1
SIZES = st.sampled_from([2, 7, MANY])


def labeller(classes, seed, samples=300):
    """Return T from random counts, sparse and dense. Label 1 catches a third of all samples."""
    rng = np.random.default_rng(seed)
    true, labels = torch.tensor(rng.integers(classes, size=(2, samples)))
    labels[::3] = 1
    weights = torch.tensor(rng.uniform(0.1, 1, samples))
    dense = torch.full((classes, classes), 0.3 / (classes - 1), dtype=torch.float64).fill_diagonal_(0.7)
    dense.index_put_((true, labels), weights, accumulate=True)
    sparse = Confusion.counted(true, labels, weights, classes) + Confusion.symmetric(classes, 0.3, CPU)
    return sparse.normalised(), dense / dense.sum(1, keepdim=True)


@settings(max_examples=10)
@given(classes=SIZES, seed=st.integers(0, 99))
def test_it_counts_looks_up_and_draws_as_a_dense_matrix_does(classes, seed):
    sparse, dense = labeller(classes, seed)
    torch.testing.assert_close(sparse.dense(), dense)
    labels = torch.tensor([[0], [1], [classes - 1]])
    torch.testing.assert_close(sparse.at(torch.arange(classes)[None], labels), dense.T[labels[:, 0]])
    ids = np.arange(500)
    drawn = sparse.draw(torch.tensor(ids % classes), torch.tensor(uniform(ids, seed)))
    assert (drawn.numpy() == draw_from_rows(dense.numpy(), ids % classes, ids, seed)).mean() > 0.99


def test_small_shares_keep_their_row_s_sum_and_take_no_cell():
    counts = Confusion.counted(
        torch.tensor([[0, 5, 6]]), torch.tensor([[0]]), torch.tensor([[0.7, 0.29999, 0.00001]]), MANY
    )
    assert counts.cells.tolist() == [5 * MANY]
    assert counts.wrong()[[0, 5, 6]].tolist() == pytest.approx([0, 0.29999, 0.00001])


@settings(max_examples=6)
@given(classes=SIZES, seed=st.integers(0, 99))
def test_the_layer_gives_the_columns_of_repeated_labels_and_of_one_that_all_classes_get(classes, seed):
    sparse, dense = labeller(classes, seed)
    expert = BayesExpert(classes)
    expert.assign(sparse, trust=0.5)
    labels = torch.tensor([1, 0, 1, classes - 1])
    torch.testing.assert_close(expert.evidence_of(labels), 0.5 * dense.T[labels].log().float())


def test_a_class_with_too_many_wrong_labels_keeps_the_commonest_and_its_sum():
    labels = torch.arange(200)
    counts = Confusion.counted(torch.tensor(0), labels, 1.0 + labels, MANY)
    confusion = (counts + Confusion.symmetric(MANY, 0.3, CPU)).normalised()
    expert = BayesExpert(MANY)
    expert.assign(confusion)
    row = expert.evidence_of(torch.arange(MANY))[:, 0].exp()
    kept = [0, *range(200 - MOST_MISTAKES, 200)]
    torch.testing.assert_close(row[kept], confusion.dense()[0, kept])
    assert float(row.sum()) == pytest.approx(1)


def test_the_whole_matrix_of_a_released_run_loads():
    dense = labeller(MANY, 0)[1].float()
    extras = nn.ModuleDict({"expert": BayesExpert(MANY), "teacher": Expert(MANY, 4, "torch")})
    saved = {f"teacher.{name}": tensor for name, tensor in extras["teacher"].named_parameters()}
    saved |= {"expert.evidence": 0.6 * dense.T.log(), "teacher.log_likelihood": dense.T.log()}
    extras.load_state_dict(saved)
    labels = torch.arange(MANY)
    torch.testing.assert_close(extras["expert"].evidence_of(labels), saved["expert.evidence"])
    torch.testing.assert_close(extras["teacher"].evidence_of(labels), saved["teacher.log_likelihood"])
    upgrade_experts(extras, saved, "")
    assert {name: each.shape for name, each in saved.items()} == {
        name: each.shape for name, each in extras.state_dict().items()
    }


def test_the_layer_compiles_whole():
    expert = BayesExpert(MANY)
    expert.assign(labeller(MANY, 0)[0])
    inputs = torch.randn(3, MANY), torch.tensor([1, 5, 1])
    torch.testing.assert_close(torch.compile(expert, fullgraph=True, backend="eager")(*inputs), expert(*inputs))
