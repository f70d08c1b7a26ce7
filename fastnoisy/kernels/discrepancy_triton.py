"""The discrepancy loss in Triton. It keeps six numbers for each row, and no probabilities.

With m = (p + q) / 2, u = -(log m + log p) / 2 and v = -(log m + log q) / 2, a row's loss is <p, u> + <q, v>.
Its derivative by p_i is u_i - 1, and the softmax cancels the constant: dL/da_i = p_i (u_i - <p, u>).
"""

from typing import Any

import torch
import triton
import triton.language as tl

from fastnoisy.kernels.held_rows import held_softmax, launch_rows
from fastnoisy.kernels.launch import launch, new_output
from fastnoisy.kernels.rows import (
    LOG2_E,
    body,
    by_thread,
    edge,
    fast_log2,
    log2_softmax,
    normaliser,
    program_rows,
    tiling,
)

_WARPS = 4
"""For each long row. It was chosen by timing on a Hopper GPU."""
_SAVED = tl.constexpr(6)
"""Numbers kept for a row's backward pass: the maximum and log-sum of each softmax, <p, u> and <q, v>."""
_UNIT = tl.constexpr(-0.5 / LOG2_E.value)
"""The -1/2 in u and v, and the change from log2 to ln. The kernels apply it once, at the end."""


@triton.jit
def _log_mean(p: tl.tensor, q: tl.tensor) -> tl.tensor:
    return fast_log2(0.5 * (p + q) + 1e-37)  # near fp32's smallest normal number, so that 0 log 0 is 0


@triton.jit
def _terms(a: tl.tensor, b: tl.tensor, offsets: tl.tensor, mask: tl.tensor, norms: tl.tuple) -> tl.tuple:
    log_p, log_q = (
        log2_softmax(a, offsets, mask, norms[0], norms[1]),
        log2_softmax(b, offsets, mask, norms[2], norms[3]),
    )
    p, q = tl.exp2(log_p), tl.exp2(log_q)
    log_m = _log_mean(p, q)
    return p, q, log_m + log_p, log_m + log_q


@triton.jit
def _row_weights(weights: tl.tensor, rows: tl.tensor, live: tl.tensor, count: int) -> tl.tensor:
    if weights is None:
        weight = tl.where(live, 1.0 / count, 0.0)
    else:
        weight = tl.load(weights + rows, live, other=0.0).to(tl.float32)
    return weight


@triton.jit(do_not_specialize=["count"])
def _forward(
    a: tl.tensor,
    b: tl.tensor,
    weights: tl.tensor,
    saved: tl.tensor,
    losses: tl.tensor,
    count: int,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
    BODY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, live = program_rows(count, ROWS)
    starts = rows * CLASSES
    top_a, log_sum_a = normaliser(a, starts, live, CLASSES, EDGE, BODY, BLOCK)
    top_b, log_sum_b = normaliser(b, starts, live, CLASSES, EDGE, BODY, BLOCK)
    norms = (top_a, log_sum_a, top_b, log_sum_b)
    offsets, mask = edge(starts, live, CLASSES, EDGE, BODY)
    p, q, u, v = _terms(a, b, offsets, mask, norms)
    pu, qv = tl.sum(p * u, 1), tl.sum(q * v, 1)
    if BODY > 0:
        more_pu, more_qv = tl.zeros([1, BLOCK // 8], tl.float32), tl.zeros([1, BLOCK // 8], tl.float32)
        for at in range(0, BODY, BLOCK):
            tile, inside = body(starts, at, BODY, BLOCK)
            more = _terms(a, b, tile, inside, norms)
            more_pu += tl.sum(by_thread(more[0] * more[2]), 2)
            more_qv += tl.sum(by_thread(more[1] * more[3]), 2)
        pu, qv = pu + tl.sum(more_pu, 1), qv + tl.sum(more_qv, 1)
    _store_rows((top_a, log_sum_a, top_b, log_sum_b, pu, qv), weights, saved, losses, rows, count)


@triton.jit(do_not_specialize=["count"])
def _held_forward(
    a: tl.tensor,
    b: tl.tensor,
    weights: tl.tensor,
    saved: tl.tensor,
    losses: tl.tensor,
    count: int,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
    BODY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, live = program_rows(count, ROWS)
    p_rim, p, top_a, log_sum_a, pu = held_softmax(a, rows * CLASSES, live, CLASSES, EDGE, BODY, BLOCK)
    q_rim, q, top_b, log_sum_b, qv = held_softmax(b, rows * CLASSES, live, CLASSES, EDGE, BODY, BLOCK)
    more_pu, more_qv = tl.zeros([1, BLOCK], tl.float32), tl.zeros([1, BLOCK], tl.float32)
    for i in tl.static_range(len(p)):
        log_m = _log_mean(p[i], q[i])
        more_pu += p[i] * log_m
        more_qv += q[i] * log_m
    log_rim = _log_mean(p_rim, q_rim)
    pu += tl.sum(more_pu) + tl.sum(p_rim * log_rim)
    qv += tl.sum(more_qv) + tl.sum(q_rim * log_rim)
    _store_rows((top_a, log_sum_a, top_b, log_sum_b, pu, qv), weights, saved, losses, rows, count)


@triton.jit
def _store_rows(
    values: tl.tuple, weights: tl.tensor, saved: tl.tensor, losses: tl.tensor, rows: tl.tensor, count: int
) -> None:
    live = rows < count
    for i in tl.static_range(_SAVED):
        tl.store(saved + rows * _SAVED + i, values[i], live)
    tl.store(
        losses + tl.program_id(0), tl.sum((values[4] + values[5]) * _row_weights(weights, rows, live, count)) * _UNIT
    )


@triton.jit
def _store_gradients(tensors: tl.tuple, offsets: tl.tensor, mask: tl.tensor, saved: tl.tuple, scale: tl.tensor) -> None:
    p, q, u, v = _terms(tensors[0], tensors[1], offsets, mask, saved)
    tl.store(tensors[2] + offsets, p * (u - saved[4][:, None]) * scale[:, None], mask)
    tl.store(tensors[3] + offsets, q * (v - saved[5][:, None]) * scale[:, None], mask)


@triton.jit(do_not_specialize=["count"])
def _backward(
    a: tl.tensor,
    b: tl.tensor,
    weights: tl.tensor,
    saved: tl.tensor,
    upstream: tl.tensor,
    grad_a: tl.tensor,
    grad_b: tl.tensor,
    count: int,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
    BODY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, live = program_rows(count, ROWS)
    starts = rows * CLASSES
    row = saved + rows * _SAVED
    norms = (
        tl.load(row, live, other=0.0),
        tl.load(row + 1, live, other=0.0),
        tl.load(row + 2, live, other=0.0),
        tl.load(row + 3, live, other=0.0),
        tl.load(row + 4, live, other=0.0),
        tl.load(row + 5, live, other=0.0),
    )
    scale = tl.load(upstream) * _UNIT * _row_weights(weights, rows, live, count)
    offsets, mask = edge(starts, live, CLASSES, EDGE, BODY)
    _store_gradients((a, b, grad_a, grad_b), offsets, mask, norms, scale)
    for at in range(0, BODY, BLOCK):
        tile, inside = body(starts, at, BODY, BLOCK)
        _store_gradients((a, b, grad_a, grad_b), tile, inside, norms, scale)


@torch.library.custom_op("fastnoisy::discrepancy", mutates_args=())
def discrepancy(a: torch.Tensor, b: torch.Tensor, weights: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    grid, constants = tiling(a.shape[0], a.shape[1], _WARPS)
    # A small batch runs as one program, which saves the launch that sums the programs' losses.
    # Eight programs of 4 warps make 32 warps, the most that CUDA allows in a block.
    if constants["BODY"] == 0 and grid[0] <= 8:
        wider = triton.next_power_of_2(max(grid[0], 1))
        grid, constants = (min(grid[0], 1),), constants | {"ROWS": constants["ROWS"] * wider, "num_warps": 4 * wider}
    loss, saved = _allocate(a, b, weights)
    losses = loss if grid == (1,) else loss.new_empty(grid)
    launch_rows(_forward, _held_forward, grid, (a, b, weights, saved, losses, len(a)), constants, (saved, losses))
    return loss if losses is loss else losses.sum(), saved


def _allocate(a: torch.Tensor, b: torch.Tensor, weights: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    return a.new_empty((), dtype=torch.float32), a.new_empty((a.shape[0], _SAVED.value), dtype=torch.float32)


@torch.library.custom_op("fastnoisy::discrepancy_backward", mutates_args=())
def _gradients(
    a: torch.Tensor, b: torch.Tensor, weights: torch.Tensor | None, saved: torch.Tensor, upstream: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    grid, constants = tiling(a.shape[0], a.shape[1], _WARPS)
    grad_a, grad_b = new_output(a, *a.shape), new_output(b, *b.shape)
    launch(_backward, grid, a, b, weights, saved, upstream, grad_a, grad_b, len(a), **constants)
    return grad_a.to(a.dtype), grad_b.to(b.dtype)


def _remember(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


discrepancy.register_fake(_allocate)
discrepancy.register_autograd(
    lambda ctx, upstream, _: (*_gradients(*ctx.saved_tensors, upstream), None), setup_context=_remember
)
_gradients.register_fake(lambda a, b, *_: (torch.empty_like(a), torch.empty_like(b)))
