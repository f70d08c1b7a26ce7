"""Tiling the rows of a contiguous logit matrix in Triton.

A long row has two parts. Its *body* starts at a multiple of 8 elements, so that loads are aligned and 16 bytes wide
whatever the class count. Its *edge* is the few columns before and after the body. A short row is all edge: one tile.
"""

import triton
import triton.language as tl

from fastnoisy.kernels import dispatch

MASKED = tl.constexpr(dispatch.MASKED)
MASKED_OUT = tl.constexpr(float("-inf"))
_INTERPRETED = tl.constexpr(dispatch.INTERPRETED)
LOG2_E = tl.constexpr(1.4426950408889634)
_LONGEST_EDGE = 2048
"""Classes. Up to this many, a row is one tile, of at most 16 values for each thread of four warps."""


def tiling(rows: int, classes: int, warps: int) -> tuple[tuple[int], dict[str, int]]:
    """Return the grid and the constants of a row kernel. `warps` is for long rows, which get a program each."""
    if classes > _LONGEST_EDGE:
        # Alignment leaves at most 14 columns outside the body. In a tile of the body, a thread loads 16.
        shape = {"ROWS": 1, "EDGE": 16, "BODY": (classes - 7) // 8 * 8, "BLOCK": 512 * warps, "num_warps": warps}
        shape["maxnreg"] = 128  # left to itself, ptxas spills a few bytes to reach a rounder number
    else:
        # Short rows share a program, so that it has 512 values or more. BLOCK is unused without a body.
        edge = triton.next_power_of_2(classes)
        shape = {"ROWS": max(1, 512 // edge), "EDGE": edge, "BODY": 0, "BLOCK": 8, "num_warps": 4}
    return (triton.cdiv(rows, shape["ROWS"]),), {"CLASSES": classes, **shape}


@triton.jit
def program_rows(count: int, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, rows < count


@triton.jit
def edge(
    starts: tl.tensor, live: tl.tensor, CLASSES: tl.constexpr, EDGE: tl.constexpr, BODY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets and the mask of the edge of the rows that begin at `starts`."""
    columns = tl.arange(0, EDGE)[None, :]
    if BODY > 0:
        columns = tl.where(columns < (-starts & 7)[:, None], columns, columns + BODY)
    return starts[:, None] + columns, live[:, None] & (columns < CLASSES)


@triton.jit
def body(starts: tl.tensor, at: int, BODY: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets and the mask of the body's tile at column `at`. A program with a body has one live row."""
    columns = at + tl.arange(0, BLOCK)[None, :]
    return ((starts + 7) // 8 * 8)[:, None] + columns, columns < BODY


@triton.jit
def load_logits(logits: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.load(logits + offsets, mask, other=MASKED_OUT).to(tl.float32), MASKED, tl.PropagateNan.ALL)


@triton.jit
def log2_softmax(
    logits: tl.tensor, offsets: tl.tensor, mask: tl.tensor, top: tl.tensor, log2_sum: tl.tensor
) -> tl.tensor:
    return (load_logits(logits, offsets, mask) - top[:, None]) * LOG2_E - log2_sum[:, None]


@triton.jit
def fast_log2(x: tl.tensor) -> tl.tensor:
    """One instruction in place of twenty, with an absolute error of 2**-22 near 1."""
    if _INTERPRETED:
        log2 = tl.log2(x)
    else:
        log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return log2


@triton.jit
def by_thread(tile: tl.tensor) -> tl.tensor:
    """Group a body's tile by the 8 columns of a load. Reducing a group needs no exchange between threads."""
    return tl.reshape(tile, [1, tile.shape[1] // 8, 8])


@triton.jit
def normaliser(
    logits: tl.tensor,
    starts: tl.tensor,
    live: tl.tensor,
    CLASSES: tl.constexpr,
    EDGE: tl.constexpr,
    BODY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each row's maximum, and log2 sum exp(logit - maximum), by the online softmax.

    The two are kept apart because their sum, the usual logsumexp, loses precision at logits of 1e4.
    """
    offsets, mask = edge(starts, live, CLASSES, EDGE, BODY)
    values = load_logits(logits, offsets, mask)
    top = tl.max(values, 1)
    if BODY > 0:
        tops, totals = tl.full([1, BLOCK // 8], MASKED, tl.float32), tl.zeros([1, BLOCK // 8], tl.float32)
        for at in range(0, BODY, BLOCK):
            tile, inside = body(starts, at, BODY, BLOCK)
            more = by_thread(load_logits(logits, tile, inside))
            higher = tl.maximum(tops, tl.max(more, 2))
            totals = totals * tl.exp2((tops - higher) * LOG2_E) + tl.sum(
                tl.exp2((more - higher[:, :, None]) * LOG2_E), 2
            )
            tops = higher
        top = tl.maximum(top, tl.max(tops, 1))
    total = tl.sum(tl.exp2((values - top[:, None]) * LOG2_E), 1)
    if BODY > 0:
        total += tl.sum(totals * tl.exp2((tops - top[:, None]) * LOG2_E), 1)
    return top, fast_log2(total)
