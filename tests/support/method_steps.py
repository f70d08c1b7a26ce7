"""A prepared method and a batch for it, with no trainer."""

from types import SimpleNamespace

import numpy as np
import torch

from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch
from fastnoisy.methods import Stage, find_method
from fastnoisy.models.backbone import Backbone
from fastnoisy.settings import resolve
from fastnoisy.shards.labels import Labels
from fastnoisy.training.engines.side import ReplicatedModel

CPU = torch.device("cpu")
GIVEN, TRUE = torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, 0, 1]), torch.tensor([0, 1, 2, 0, 0, 1, 3, 3, 0, 2])
NONE = torch.full((10,), -1)


def build(name, given, verified, **options):
    method = find_method(name)(resolve(None, options), Backbone("small_cnn", pretrained=False, image_size=8), 4)
    services = SimpleNamespace(
        device=CPU, cluster=World(CPU), side_model=lambda n, lr: ReplicatedModel(method.extras[n], lr, World(CPU))
    )
    method.prepare(Labels(np.asarray(given), np.asarray(verified)), services)
    method.module.eval()  # freezes BatchNorm
    method.start_epoch(options.get("epochs", 10) // 2, Stage("train", 1))
    method.start_step(1.0)
    return method


def batch_of(*rows):
    weights = torch.cat([torch.full((n,), 1 / n) for n in rows])
    return Batch(torch.randn(10, 3, 8, 8), torch.arange(10), weights, rows, host_ids=np.arange(10))
