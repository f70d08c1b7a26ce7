"""Telling sets of weights apart."""

from collections.abc import Mapping

import torch
import xxhash


def checksum(state: Mapping[str, torch.Tensor], position: str = "") -> str:
    digest = xxhash.xxh3_128(position.encode())
    for name, tensor in sorted(state.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
