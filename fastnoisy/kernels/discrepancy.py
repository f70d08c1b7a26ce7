"""DAT's discrepancy loss (Qu et al., CVPR 2021, equation 9)."""

import torch

from fastnoisy.errors import FastnoisyError
from fastnoisy.kernels.dispatch import check_logits, check_per_row, use_triton, widened


def discrepancy_loss(
    logits_a: torch.Tensor, logits_b: torch.Tensor, backend: str = "auto", *, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the batch mean of JSD(p, q) + H(p) + H(q), in fp32, for p and q the softmaxes of two logit matrices.

    With `weights`, one constant for each row, it returns their weighted sum instead. An empty batch gives 0.
    """
    check_logits(logits_a)
    check_logits(logits_b)
    if logits_a.shape != logits_b.shape or logits_a.device != logits_b.device:
        raise FastnoisyError(
            f"The two logit matrices differ: {tuple(logits_a.shape)} on {logits_a.device} "
            f"and {tuple(logits_b.shape)} on {logits_b.device}."
        )
    if weights is not None:
        check_per_row("weights", weights, logits_a)
        weights = weights.detach().contiguous()
    if not use_triton(backend, logits_a.device, torch.promote_types(logits_a.dtype, logits_b.dtype)):
        return _reference(logits_a, logits_b, weights)
    from fastnoisy.kernels.discrepancy_triton import discrepancy

    return discrepancy(logits_a.contiguous(), logits_b.contiguous(), weights)[0]


def _reference(logits_a: torch.Tensor, logits_b: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    log_p = widened(logits_a).log_softmax(1)
    log_q = widened(logits_b).log_softmax(1)
    p = log_p.exp()
    q = log_q.exp()
    m = (p + q) / 2
    # JSD = H(m) - (H(p) + H(q)) / 2, so half of each entropy is left.
    # The clamp is near fp32's smallest normal number, and makes 0 log 0 zero.
    rows = -(m * m.clamp(min=1e-37).log() + (p * log_p + q * log_q) / 2).sum(1)
    return rows.sum() / max(len(rows), 1) if weights is None else (rows * weights).sum()
