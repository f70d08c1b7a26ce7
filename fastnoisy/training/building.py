"""Building a method's networks, and the evaluator that runs them."""

from dataclasses import replace

import numpy as np

from fastnoisy.distributed.devices import compute_dtype
from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.loading.choice import CPU_DECODER, choose_for_pass
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.loader import Loader, choose_decoder
from fastnoisy.loading.order import evaluation_plans
from fastnoisy.methods import find_method
from fastnoisy.methods.base import Method
from fastnoisy.models.architecture import Architecture
from fastnoisy.models.backbone import Backbone
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.optimization import with_default_rates
from fastnoisy.training.sizing import default_batch_size


def build_method(
    settings: Settings,
    classes: int,
    world: World,
    *,
    pretrained: bool,
    samples: int = 0,
    architecture: Architecture | None = None,
) -> Method:
    """Build the networks, and fill in the settings that depend on them. An unset batch size suits `samples`."""
    backbone = Backbone(
        settings.model,
        pretrained=pretrained,
        image_size=settings.image_size,
        dropout=settings.dropout,
        architecture=architecture,
    )
    if settings.progressive and backbone.has_fixed_size:
        raise FastnoisyError(f"{settings.model} takes images of one size only. Leave out --progressive.")
    if settings.batch_size is None:
        batch_size = default_batch_size(backbone.to(world.device), settings, world, samples)
        settings = replace(settings, batch_size=batch_size)
    settings = replace(with_default_rates(settings, backbone), image_size=backbone.image_size)
    method = find_method(settings.method)(settings, backbone, classes)
    method.module.to(world.device)
    method.extras.to(world.device)
    return method


def pixels_of(method: Method, world: World) -> Pixels:
    backbone = method.module.backbone
    dtype = compute_dtype(method.settings.precision, world.device)
    return Pixels(
        backbone.mean, backbone.std, dtype, world.device, enlarges_bicubic=backbone.architecture.enlarges_bicubic
    )


def build_evaluator(method: Method, dataset: Dataset, world: World, decoder: str = CPU_DECODER) -> Evaluator:
    kind = choose_decoder(decoder, world.device)
    loader = Loader(dataset, pixels_of(method, world), kind, method.settings.workers)
    return Evaluator(method, dataset, loader, world)


def evaluator_for_pass(method: Method, dataset: Dataset, ids: np.ndarray, size: int, world: World) -> Evaluator:
    """Return an evaluator whose decoder suits one pass over `ids`."""
    plans = evaluation_plans(dataset, ids, method.settings, size, world)
    decoder = choose_for_pass(dataset, plans, len(ids) // world.size, world.device)
    return build_evaluator(method, dataset, world, decoder)
