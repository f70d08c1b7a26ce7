"""Decoding plans on the CPU."""

import torch

from fastnoisy.distributed.world import World
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.order import training_plans
from fastnoisy.settings import Settings

CPU = torch.device("cpu")
LEVELS = Pixels((0,) * 3, (1 / 255,) * 3, torch.float32, CPU)


def plans_of(dataset, streams, rank=0, ranks=1, epoch=0, size=16, **settings):
    return list(training_plans(dataset, streams, Settings(**settings), epoch, size, World(CPU, rank, ranks)))
