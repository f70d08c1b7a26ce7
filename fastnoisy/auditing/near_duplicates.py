"""Pairs of images whose features are nearly the same, in time that grows with the samples and not with their square."""

import numpy as np
import torch

from fastnoisy.auditing.ranking import Parts

SIMILARITY = 0.97
"""The least cosine between centred features."""
_SKETCH = 128
_ORDERS = 8
_NEIGHBOURS = 6


def find_near_duplicates(parts: Parts, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of ids and their similarities, the most similar first. It may miss a pair, and invents none.

    Samples are sorted by the signs of random projections, several times over, and compared with their neighbours.
    """
    generator = torch.Generator().manual_seed(0)
    sketches = []
    centre = None
    projection = None
    for _, features in parts(ids):
        features = features.float().cpu()
        if centre is None or projection is None:
            centre = features.mean(0)
            projection = torch.linalg.qr(torch.randn(len(centre), min(_SKETCH, len(centre)), generator=generator)).Q
        sketches.append(torch.nn.functional.normalize((features - centre) @ projection).half())
    sketch = torch.cat(sketches)
    found: dict[int, tuple[float, int]] = {}
    del sketches
    bits = min(len(ids).bit_length() + 4, sketch.shape[1])
    for _ in range(_ORDERS):
        signs = sketch[:, torch.randperm(sketch.shape[1], generator=generator)[:bits]] > 0
        order = torch.cat([(block * 2 ** torch.arange(bits)).sum(1) for block in signs.split(2**16)]).argsort(
            stable=True
        )
        for start in range(0, len(order), 2**14):
            rows = order[start : start + 2**14 + _NEIGHBOURS]
            block = sketch[rows].float()
            for gap in range(1, min(_NEIGHBOURS + 1, len(rows))):
                cosines = torch.linalg.vecdot(block[gap:], block[:-gap])
                close = (cosines >= SIMILARITY).nonzero()[:, 0]
                pairs = torch.stack([rows[close], rows[close + gap]], 1).sort(1).values
                # One partner for each image is enough to show a group, and bounds the result.
                for (first, second), cosine in zip(pairs.tolist(), cosines[close].tolist(), strict=True):
                    found[second] = max(found.get(second, (0.0, 0)), (cosine, first))
    ranked = sorted(found.items(), key=lambda item: -item[1][0])
    pairs_found = np.array([(first, second) for second, (_, first) in ranked], int).reshape(-1, 2)
    return ids[pairs_found], np.array([min(cosine, 1) for _, (cosine, _) in ranked])
