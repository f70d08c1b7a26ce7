"""On a GPU, a long job replays the pass from a CUDA graph, so that Python does not launch each kernel."""

from collections import Counter

import torch

from fastnoisy.models.inference.checking import Network, passes_check

CAPTURE_AT = 16
"""Batches of one shape. A capture and its check cost about three passes, which a shorter job would not earn back."""


class Replayed:
    """Keeps one graph. A batch of any other shape, such as the last, runs without it."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._seen: Counter[torch.Size] = Counter()
        self.graph: _Graph | None = None

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if self.graph is not None and self.graph.shape == images.shape:
            return self.graph(images)
        features = self._network(images)
        self._seen[images.shape] += 1
        if self.graph is None and self._seen[images.shape] == CAPTURE_AT:
            graph = _Graph(self._network, images)
            if passes_check("The CUDA graph", graph, images, features):
                self.graph = graph
        return features


class _Graph:
    """Captures in its first call."""

    def __init__(self, network: Network, example: torch.Tensor) -> None:
        self.shape = example.shape
        self._network = network
        self._input = torch.zeros_like(example)
        self._graph = torch.cuda.CUDAGraph()
        self._output: torch.Tensor | None = None

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if self._output is None:
            # A failed capture leaves its own stream current, so the outer context puts ours back.
            # The mode lets the loader's thread use the GPU meanwhile.
            capture = torch.cuda.graph(self._graph, capture_error_mode="thread_local")
            with torch.cuda.stream(torch.cuda.current_stream()), capture:
                self._output = self._network(self._input)
        self._input.copy_(images)
        self._graph.replay()
        return self._output.clone()
