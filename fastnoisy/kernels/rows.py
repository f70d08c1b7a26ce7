"""Walking the rows of a contiguous logit matrix in Triton.

A short row is one tile, the edge. A long row is a body, which starts at a multiple of 8 elements so that its loads
are 16 bytes wide whatever the class count, and an edge with the few columns before and after the body.
"""

import triton
import triton.language as tl

from fastnoisy.kernels import dispatch

MASKED = tl.constexpr(dispatch.MASKED)
_INTERPRETED = tl.constexpr(dispatch.INTERPRETED)
_LONGEST_EDGE = 2048


def tiling(rows: int, classes: int) -> tuple[tuple[int], dict[str, int]]:
    """Return the grid and the constants of a kernel that walks rows."""
    if classes > _LONGEST_EDGE:
        block = 2048 if classes < 8192 else 8192
        shape = {"ROWS": 1, "EDGE": 16, "BODY": (classes - 7) // 8 * 8, "BLOCK": block, "num_warps": block // 512}
    else:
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
    values = tl.load(logits + offsets, mask, other=0.0).to(tl.float32)
    return tl.where(mask, tl.where(values < MASKED, MASKED, values), 2 * MASKED)


@triton.jit
def fast_log(x: tl.tensor) -> tl.tensor:
    """One instruction in place of twenty, with an absolute error of 2**-22 near 1."""
    if _INTERPRETED:
        log2 = tl.log2(x)
    else:
        log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return log2 * 0.6931471805599453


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
    """Return each row's maximum and log sum exp(logit - maximum). Their sum would lose digits at logits of 1e4."""
    offsets, mask = edge(starts, live, CLASSES, EDGE, BODY)
    values = load_logits(logits, offsets, mask)
    top = tl.max(values, 1)
    total = tl.sum(tl.exp(values - top[:, None]), 1)
    for at in range(0, BODY, BLOCK):
        tile, inside = body(starts, at, BODY, BLOCK)
        more = load_logits(logits, tile, inside)
        new_top = tl.maximum(top, tl.max(more, 1))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(more - new_top[:, None]), 1)
        top = new_top
    return top, tl.log(total)
