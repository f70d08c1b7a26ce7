"""Softmax, one-hot and concatenation in one Triton launch.

The one-hot half compares each column with the label and never indexes by it, so no label can leave the buffer.
With g the gradient of the softmax half, dL/dz_i = p_i (g_i - <p, g>).
"""

from typing import Any

import torch
import triton
import triton.language as tl

from fastnoisy.kernels.held_rows import held_softmax, launch_rows
from fastnoisy.kernels.launch import new_output
from fastnoisy.kernels.rows import body, edge, log2_softmax, normaliser, program_rows, tiling

_WARPS = 8
"""For each long row. It was chosen by timing on a Hopper GPU."""


@triton.jit
def _softmax(logits: tl.tensor, offsets: tl.tensor, mask: tl.tensor, norm: tl.tuple) -> tl.tensor:
    return tl.exp2(log2_softmax(logits, offsets, mask, norm[0], norm[1]))


@triton.jit(do_not_specialize=["count"])
def _forward(
    logits: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    norms: tl.tensor,
    count: int,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
    BODY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, live = program_rows(count, ROWS)
    starts = rows * CLASSES
    left = 2 * starts
    norm = normaliser(logits, starts, live, CLASSES, EDGE, BODY, BLOCK)
    offsets, mask = edge(left, live, CLASSES, EDGE, BODY)
    tl.store(out + offsets, _softmax(logits, offsets - starts[:, None], mask, norm), mask)
    for at in range(0, BODY, BLOCK):
        tile, inside = body(left, at, BODY, BLOCK)
        tl.store(out + tile, _softmax(logits, tile - starts[:, None], inside, norm), inside)
    _store_rest((labels, out, norms), norm, rows, live, CLASSES, EDGE, BODY, BLOCK)


@triton.jit(do_not_specialize=["count"])
def _held_forward(
    logits: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    norms: tl.tensor,
    count: int,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
    BODY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, live = program_rows(count, ROWS)
    starts = rows * CLASSES
    rim, p, top, log2_sum, _ = held_softmax(logits, starts, live, CLASSES, EDGE, BODY, BLOCK)
    offsets, mask = edge(starts, live, CLASSES, EDGE, BODY)
    tl.store(out + (offsets + starts[:, None]), rim, mask)
    for i in tl.static_range(len(p)):
        tile, inside = body(starts, i * BLOCK, BODY, BLOCK)
        tl.store(out + (tile + starts[:, None]), p[i], inside)
    _store_rest((labels, out, norms), (top, log2_sum), rows, live, CLASSES, EDGE, BODY, BLOCK)


@triton.jit
def _store_rest(
    tensors: tl.tuple,
    norm: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    CLASSES: tl.constexpr,
    EDGE: tl.constexpr,
    BODY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the normaliser, and the one-hot half."""
    labels, out, norms = tensors
    tl.store(norms + 2 * rows, norm[0], live)
    tl.store(norms + 2 * rows + 1, norm[1], live)
    right = (2 * rows + 1) * CLASSES
    hot = (right + tl.load(labels + rows, live, other=-1).to(tl.int64))[:, None]
    offsets, mask = edge(right, live, CLASSES, EDGE, BODY)
    tl.store(out + offsets, (offsets == hot).to(tl.float32), mask)
    for at in range(0, BODY, BLOCK):
        tile, inside = body(right, at, BODY, BLOCK)
        tl.store(out + tile, (tile == hot).to(tl.float32), inside)


@triton.jit
def _load_pair(tensors: tl.tuple, offsets: tl.tensor, mask: tl.tensor, starts: tl.tensor, norm: tl.tuple) -> tl.tuple:
    """Return p and g. p is recomputed, because a half-precision output is too coarse for g - <p, g>."""
    g = tl.load(tensors[1] + (offsets + starts[:, None]), mask, other=0.0).to(tl.float32)
    return _softmax(tensors[0], offsets, mask, norm), g


@triton.jit(do_not_specialize=["count"])
def _backward(
    logits: tl.tensor,
    norms: tl.tensor,
    upstream: tl.tensor,
    grad: tl.tensor,
    count: int,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
    BODY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, live = program_rows(count, ROWS)
    starts = rows * CLASSES
    norm = (tl.load(norms + 2 * rows, live, other=0.0), tl.load(norms + 2 * rows + 1, live, other=0.0))
    offsets, mask = edge(starts, live, CLASSES, EDGE, BODY)
    p, g = _load_pair((logits, upstream), offsets, mask, starts, norm)
    pg = tl.sum(p * g, 1)
    if BODY > 0:
        more_pg = tl.zeros([1, BLOCK], tl.float32)
        for at in range(0, BODY, BLOCK):
            tile, inside = body(starts, at, BODY, BLOCK)
            more = _load_pair((logits, upstream), tile, inside, starts, norm)
            more_pg += more[0] * more[1]
        pg += tl.sum(more_pg, 1)
    tl.store(grad + offsets, p * (g - pg[:, None]), mask)
    for at in range(0, BODY, BLOCK):
        tile, inside = body(starts, at, BODY, BLOCK)
        more = _load_pair((logits, upstream), tile, inside, starts, norm)
        tl.store(grad + tile, more[0] * (more[1] - pg[:, None]), inside)


@triton.jit(do_not_specialize=["count"])
def _held_backward(
    logits: tl.tensor,
    norms: tl.tensor,
    upstream: tl.tensor,
    grad: tl.tensor,
    count: int,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
    BODY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, live = program_rows(count, ROWS)
    starts = rows * CLASSES
    norm = (tl.load(norms + 2 * rows, live, other=0.0), tl.load(norms + 2 * rows + 1, live, other=0.0))
    pairs: tl.tuple = ()
    more_pg = tl.zeros([1, BLOCK], tl.float32)
    for i in tl.static_range((BODY + BLOCK - 1) // BLOCK):
        tile, inside = body(starts, i * BLOCK, BODY, BLOCK)
        pairs += (_load_pair((logits, upstream), tile, inside, starts, norm),)
        more_pg += pairs[i][0] * pairs[i][1]
    offsets, mask = edge(starts, live, CLASSES, EDGE, BODY)
    p, g = _load_pair((logits, upstream), offsets, mask, starts, norm)
    pg = tl.sum(p * g) + tl.sum(more_pg)
    tl.store(grad + offsets, p * (g - pg), mask)
    for i in tl.static_range(len(pairs)):
        tile, inside = body(starts, i * BLOCK, BODY, BLOCK)
        tl.store(grad + tile, pairs[i][0] * (pairs[i][1] - pg), inside)


@torch.library.custom_op("fastnoisy::softmax_one_hot", mutates_args=())
def softmax_one_hot(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    (count, classes), (grid, constants) = logits.shape, tiling(logits.shape[0], logits.shape[1], _WARPS)
    out, norms = new_output(logits, count, 2 * classes), logits.new_empty((count, 2), dtype=torch.float32)
    launch_rows(_forward, _held_forward, grid, (logits, labels, out, norms, count), constants, (out, norms))
    return out.to(logits.dtype), norms


@softmax_one_hot.register_fake
def _allocate(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    count, classes = logits.shape
    return logits.new_empty(count, 2 * classes), logits.new_empty((count, 2), dtype=torch.float32)


@torch.library.custom_op("fastnoisy::softmax_one_hot_backward", mutates_args=())
def _gradient(logits: torch.Tensor, norms: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
    grid, constants = tiling(logits.shape[0], logits.shape[1], _WARPS)
    grad = new_output(logits, *logits.shape)
    arguments = (logits, norms, upstream.contiguous(), grad, len(logits))
    launch_rows(_backward, _held_backward, grid, arguments, constants, (grad,))
    return grad.to(logits.dtype)


def _remember(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


softmax_one_hot.register_autograd(
    lambda ctx, upstream, _: (_gradient(*ctx.saved_tensors, upstream), None), setup_context=_remember
)
_gradient.register_fake(lambda logits, *_: torch.empty_like(logits))
