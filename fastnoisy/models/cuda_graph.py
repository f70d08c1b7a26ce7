"""A module's forward and backward pass as CUDA graphs, behind ordinary autograd functions.

Unlike `torch.cuda.make_graphed_callables`, it leaves BatchNorm's statistics as they were before the warm-up, lets the
loader's thread use the GPU during the capture, and hands out gradients that the next replay does not overwrite.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

_CAPTURE: dict[str, Any] = {"capture_error_mode": "thread_local"}


@dataclass
class _Part:
    """A stretch of the backward pass."""

    names: list[str]
    graph: torch.cuda.CUDAGraph = field(default_factory=torch.cuda.CUDAGraph)
    gradients: list[torch.Tensor] = field(default_factory=list)


class GraphedCall:
    """Captures `module(example, cuts)`, in which the module may append one activation to the list `cuts`.

    The backward pass is then two graphs, split there. The engine exchanges the gradients of the late parameters, those
    after the cut, while the second graph runs.
    """

    def __init__(self, module: nn.Module, example: torch.Tensor, is_late: Callable[[str], bool]) -> None:
        self.parameters = dict(module.named_parameters())
        self.input = example.clone()
        self.early = _Part([name for name in self.parameters if not is_late(name)])
        self.late = _Part([name for name in self.parameters if is_late(name)])

        def run() -> tuple[torch.Tensor, dict[str, torch.Tensor], list[torch.Tensor]]:
            # Aliases keep the engine's gradient hooks, and their streams, out of the capture.
            aliases = {name: parameter.detach().requires_grad_() for name, parameter in self.parameters.items()}
            cuts: list[torch.Tensor] = []
            return functional_call(module, aliases, (self.input, cuts)), aliases, cuts

        buffers = [buffer.clone() for buffer in module.buffers()]
        run()[0].sum().backward()  # compiles the kernels, and lets cuDNN pick its algorithms
        for buffer, before in zip(module.buffers(), buffers, strict=True):
            buffer.copy_(before)

        self.forward = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.forward, **_CAPTURE):
            output, aliases, cuts = run()
        self.output = output.detach()
        self.upstream = torch.empty_like(output)
        roots = [output]
        upstream = [self.upstream]
        for part, ends in ((self.late, cuts), (self.early, [])):
            with torch.cuda.graph(part.graph, self.forward.pool(), **_CAPTURE):
                found = torch.autograd.grad(roots, [*ends, *(aliases[name] for name in part.names)], upstream)
                part.gradients = [gradient.contiguous() for gradient in found[len(ends) :]]
            if not ends:
                break
            roots = ends
            upstream = list(found[: len(ends)])

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        self.input.copy_(images)
        self.forward.replay()
        output = self.output
        for part in (self.early, self.late):
            if part.names:
                output = _Replay.apply(output, self.upstream, part, *(self.parameters[name] for name in part.names))
        return output


class _Replay(torch.autograd.Function):
    """The identity on the output, with a part's backward pass attached."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, upstream: torch.Tensor, part: _Part, *_: torch.Tensor) -> torch.Tensor:
        ctx.upstream = upstream
        ctx.part = part
        return output.clone()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        part = ctx.part
        ctx.part = None
        ctx.upstream.copy_(upstream)
        part.graph.replay()
        return upstream, None, None, *torch._foreach_mul(part.gradients, 1.0)
