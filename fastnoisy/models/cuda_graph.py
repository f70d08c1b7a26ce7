"""A module's forward and backward pass as two CUDA graphs, behind an ordinary autograd function.

Unlike `torch.cuda.make_graphed_callables`, it leaves BatchNorm's statistics as they were before the warm-up, lets the
loader's thread use the GPU during the capture, and hands out gradients that the next replay does not overwrite.
"""

from typing import Any

import torch
from torch import nn
from torch.func import functional_call


class GraphedCall:
    def __init__(self, module: nn.Module, example: torch.Tensor, keywords: dict[str, Any]) -> None:
        self.parameters, self.input = list(module.parameters()), example.clone()
        buffers = [buffer.clone() for buffer in module.buffers()]

        def run() -> tuple[torch.Tensor, list[torch.Tensor]]:
            # Aliases keep the engine's gradient hooks, and their streams, out of the capture.
            aliases = {name: parameter.detach().requires_grad_() for name, parameter in module.named_parameters()}
            return functional_call(module, aliases, (self.input,), keywords), list(aliases.values())

        output, aliases = run()  # compiles the kernels, and lets cuDNN pick its algorithms
        self.upstream = torch.ones_like(output)
        torch.autograd.grad(output, aliases, self.upstream)
        del output
        for buffer, before in zip(module.buffers(), buffers, strict=True):
            buffer.copy_(before)

        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.forward, capture_error_mode="thread_local"):
            output, aliases = run()
        with torch.cuda.graph(self.backward, self.forward.pool(), capture_error_mode="thread_local"):
            self.gradients = [grad.contiguous() for grad in torch.autograd.grad(output, aliases, self.upstream)]
        self.output = output.detach()

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        return _Replay.apply(self, images, *self.parameters)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: GraphedCall, images: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.graph = graph
        graph.input.copy_(images)
        graph.forward.replay()
        return graph.output.clone()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        graph, ctx.graph = ctx.graph, None
        graph.upstream.copy_(upstream)
        graph.backward.replay()
        return None, None, *torch._foreach_mul(graph.gradients, 1.0)
