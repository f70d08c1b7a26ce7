"""Single-pass kernels for long rows: a row is read once and held in registers. Those of rows.py read it twice.

A single pass saves memory traffic and exponentials, but its registers lower the occupancy. Which is faster depends on
the GPU, so the first call for a shape checks one kernel's result against the other's, and times both.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from fastnoisy.kernels.launch import launch
from fastnoisy.kernels.rows import LOG2_E, MASKED, body, edge, load_logits

_HELD_BY_A_THREAD = 48
"""Columns per thread. Two fp32 rows then take 96 of a thread's 128 registers, and leave 32 to work in."""
_WARPS = (4, 8, 16)
"""The fewest that hold the row are used. 16 warps at 128 registers a thread fill a multiprocessor's register file."""
_WORTH_HOLDING = 2**24
"""A matrix with fewer logits stays in the L2 cache between the two reads, so a single pass would save little."""
_holding_wins: dict[tuple[object, ...], bool] = {}


@triton.jit
def held_softmax(
    logits: tl.tensor,
    starts: tl.tensor,
    live: tl.tensor,
    CLASSES: tl.constexpr,
    EDGE: tl.constexpr,
    BODY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Return p on the edge, p on each tile of the body, what `normaliser` returns, and <p, log2 p>.

    It does not use `by_thread`, with which Triton would convert the tiles' layouts, and spill registers.
    """
    offsets, mask = edge(starts, live, CLASSES, EDGE, BODY)
    rim = load_logits(logits, offsets, mask)
    tiles: tl.tuple = ()
    tops = tl.full([1, BLOCK], MASKED, tl.float32)
    for i in tl.static_range((BODY + BLOCK - 1) // BLOCK):
        tile, inside = body(starts, i * BLOCK, BODY, BLOCK)
        tiles += (load_logits(logits, tile, inside),)
        tops = tl.maximum(tops, tiles[i])
    top = tl.maximum(tl.max(rim), tl.max(tops))

    powers: tl.tuple = ()
    totals, moments = tl.zeros([1, BLOCK], tl.float32), tl.zeros([1, BLOCK], tl.float32)
    for i in tl.static_range(len(tiles)):
        exponents = (tiles[i] - top) * LOG2_E
        powers += (tl.exp2(exponents),)
        totals += powers[i]
        moments += powers[i] * exponents
    rim = (rim - top) * LOG2_E
    total = tl.sum(totals) + tl.sum(tl.exp2(rim))
    moment = tl.sum(moments) + tl.sum(tl.exp2(rim) * rim)

    shares: tl.tuple = ()
    scale = 1 / total
    for i in tl.static_range(len(tiles)):
        shares += (powers[i] * scale,)
    log2_sum = tl.log2(total)
    return tl.exp2(rim) * scale, shares, top, log2_sum, moment / total - log2_sum


def launch_rows(
    walking: Any,
    holding: Any,
    grid: tuple[int],
    arguments: Sequence[Any],
    constants: dict[str, Any],
    outputs: Sequence[torch.Tensor],
) -> None:
    """Launch the two-pass kernel, `walking`, or the single-pass one, `holding`. `arguments` starts with the logits."""
    logits = arguments[0]
    walk = partial(launch, walking, grid, *arguments, **constants)
    warps = next((warps for warps in _WARPS if 0 < constants["BODY"] <= 32 * warps * _HELD_BY_A_THREAD), None)
    if warps is None or (logits.is_cuda and logits.numel() < _WORTH_HOLDING):
        walk()
        return
    wider: dict[str, Any] = constants | {"BLOCK": 256 * warps, "num_warps": warps}  # a thread loads 8 columns at once
    hold = partial(launch, holding, grid, *arguments, **wider)
    key = (holding, logits.device, logits.dtype, logits.shape[1])
    if logits.is_cuda and key not in _holding_wins and not torch.cuda.is_current_stream_capturing():
        with torch.cuda.device(logits.device):
            _holding_wins[key] = agree(walk, hold, outputs) and _milliseconds(hold) < _milliseconds(walk)
    (hold if _holding_wins.get(key, not logits.is_cuda) else walk)()


def agree(known: Callable[[], None], new: Callable[[], None], outputs: Sequence[torch.Tensor]) -> bool:
    """Say whether `new` writes the same `outputs` as `known`, to within rounding and the order of the sums."""
    known()
    expected = [output.clone() for output in outputs]
    for output in outputs:
        output.fill_(torch.nan)
    try:
        new()
    except triton.TritonError:  # it does not compile for this GPU, or does not fit
        return False
    return all(
        torch.dist(output, wanted) <= max(torch.finfo(wanted.dtype).eps, 1e-4) * wanted.norm()
        for output, wanted in zip(outputs, expected, strict=True)
    )


def _milliseconds(work: Callable[[], None]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # keeps the device busy while the first timed launch is prepared
    start.record()
    for _ in range(5):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
