"""The faster paths that a run is on."""

from dataclasses import dataclass


@dataclass
class Acceleration:
    fused: bool = False
    compiled: bool = False
    graphed: bool = False
    """The backbone is replayed from CUDA graphs, unless the whole step is."""
    replayed: bool = False
    """The whole step is replayed from one CUDA graph. It goes off if that graph fails its check."""
