"""What fits on the device: the memory of a step, and from it the batch size."""

from dataclasses import dataclass

import torch

from fastnoisy.distributed.devices import compute_dtype
from fastnoisy.distributed.world import World
from fastnoisy.models.backbone import Backbone
from fastnoisy.settings import BASE_BATCH, Settings

_SATURATING = 256
"""Images for each GPU. ResNet50's throughput was measured there, and grows little beyond."""
_FEWEST_FOR_BATCH_NORM = 16
_LARGEST_BATCH = 8192
"""Beyond it, ResNet50 is known to lose accuracy without a special optimizer."""
_FEWEST_STEPS = 50
"""In an epoch. Small data needs updates more than throughput."""
_BYTES_FOR_EACH_WEIGHT = 20
"""The fp32 weight, its gradient, a graph's copy of that, and Adam's two moments."""
_MARGIN = 1.5
"""For the backward pass's temporaries, cuDNN's workspace and the batches that wait."""


@dataclass(frozen=True)
class Footprint:
    """An upper estimate of a training step's memory, in bytes."""

    fixed: int
    each_image: int

    def of(self, images: float) -> float:
        return self.fixed + self.each_image * images


def footprint(backbone: Backbone, dtype: torch.dtype) -> Footprint:
    """Count what autograd saves for one more image. It changes no weight, no statistic and no random state."""
    device = next(backbone.parameters()).device
    size = backbone.image_size

    def saved_for(count: int) -> int:
        storages: dict[int, torch.UntypedStorage] = {}

        def note(tensor: torch.Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
            backbone(torch.zeros(count, 3, size, size, dtype=dtype, device=device))
        return sum(storage.nbytes() for storage in storages.values())

    was_training = backbone.training
    backbone.eval()
    each_image = saved_for(2) - saved_for(1)
    backbone.train(was_training)
    weights = sum(parameter.numel() for parameter in backbone.parameters())
    return Footprint(_BYTES_FOR_EACH_WEIGHT * weights, round(_MARGIN * each_image))


def step_footprint(backbone: Backbone, settings: Settings, device: torch.device) -> Footprint:
    """Return the footprint for each image of a rank's main stream, with room for a second stream or network."""
    one = footprint(backbone, compute_dtype(settings.precision, device))
    return Footprint(2 * one.fixed, round(one.each_image * (1 + max(settings.clean_ratio, 1)) / settings.accumulation))


def default_batch_size(backbone: Backbone, settings: Settings, world: World, samples: int) -> int:
    """Return the same size on every rank: the one that the smallest GPU allows."""
    if world.device.type != "cuda":
        return BASE_BATCH
    step = step_footprint(backbone, settings, world.device)
    free = torch.cuda.mem_get_info(world.device)[0]
    return min(world.collect(lambda: gpu_batch_size(step, free, world.size, samples)))


def gpu_batch_size(step: Footprint, memory: int, ranks: int, samples: int) -> int:
    """Return a global batch that keeps `ranks` GPUs busy, fits `memory` bytes on each, and leaves enough steps."""
    wanted = min(max(samples / _FEWEST_STEPS, BASE_BATCH), _LARGEST_BATCH)
    each = _SATURATING
    while each > _FEWEST_FOR_BATCH_NORM and each * ranks > wanted:
        each //= 2
    while each > 2 and step.of(each) > memory:
        each //= 2
    return each * ranks
