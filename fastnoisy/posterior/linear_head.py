"""One softmax head on raw features, for a student to start from, or for a teacher to be exported with."""

import torch

from fastnoisy.posterior.beliefs import Beliefs

_ITERATIONS = 40
"""Of L-BFGS. The prior makes the problem so well conditioned that more change little."""
_FEWEST_ITERATIONS = 8
"""Enough to scale and roughly turn the classes' means, which is where the first step points."""
_MOST_PRODUCTS = 2e12
"""Samples x features x classes x iterations. Past it, a large problem gets fewer iterations."""
_PRIOR_STRENGTH = 0.5
"""The weight decay is this over the square root of the samples, for features of variance 1."""
_PRIOR_SAMPLES = 0.1
"""Imagined samples in each class, so that an empty class starts with a finite bias."""
_MOST_ELEMENTS = 20_000_000
"""Features or logits at a time: 80 MB."""
_LONGEST_HISTORY = 10
_MOST_REMEMBERED = 250_000_000
"""Weights x the steps that L-BFGS remembers: 2 GB. A head of tens of thousands of classes gets a shorter history."""


@torch.no_grad()
def fit_linear_head(features: torch.Tensor, targets: Beliefs, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weight (class, feature) and the bias of a logistic regression under a Gaussian prior.

    A sample counts as much as its targets sum to, so junk counts for nothing.
    """
    samples, width = features.shape
    blocks = torch.arange(samples, device=features.device).split(_MOST_ELEMENTS // max(width, classes))
    standard = features.to(torch.float32, copy=True)
    centre = standard.mean(0)
    standard -= centre
    scale = (torch.linalg.vector_norm(standard, dim=1).square().mean() / width).sqrt().clamp(min=1e-6)
    standard /= scale

    total = targets.values.sum().clamp(min=1)
    decay = _PRIOR_STRENGTH / total.sqrt()
    weight = standard.new_zeros(classes, width)
    sizes = targets.totals(classes)
    bias = (sizes + _PRIOR_SAMPLES).log().log_softmax(0)

    def objective() -> torch.Tensor:
        """Return the loss, and set its gradients: that of a logit is the probability less the target."""
        loss = decay * weight.square().sum()
        weight.grad = 2 * decay * weight
        bias.grad = torch.zeros_like(bias)
        for rows, block in zip(blocks, standard.split(len(blocks[0])), strict=True):
            wanted = targets.rows(rows).dense(classes) / total
            log_p = torch.addmm(bias, block, weight.T).log_softmax(1)
            loss -= (log_p * wanted).sum()
            errors = log_p.exp() * wanted.sum(1, keepdim=True) - wanted
            weight.grad += errors.T @ block
            bias.grad += errors.sum(0)
        return loss

    affordable = int(_MOST_PRODUCTS / (samples * width * classes))
    iterations = max(_FEWEST_ITERATIONS, min(_ITERATIONS, affordable))
    history = max(1, min(_LONGEST_HISTORY, _MOST_REMEMBERED // weight.numel()))
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=iterations, history_size=history, line_search_fn="strong_wolfe"
    )
    optimizer.step(objective)
    raw_weight = weight / scale
    return raw_weight, bias - raw_weight @ centre
