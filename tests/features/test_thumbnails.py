"""A frozen encoder enlarges thumbnails with a bicubic filter, and other images as training does."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fastnoisy.loading.cpu_decoder import CpuDecoder
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.loader import Loader, choose_decoder
from fastnoisy.loading.order import centre_plan
from fastnoisy.shards.dataset import Dataset
from tests.support.plans import CPU, LEVELS


@pytest.mark.parametrize("decoder", ["torchvision", "dali"])
def test_only_windows_of_half_the_size_or_less_are_bicubic(data, decoder):
    dataset = Dataset(data)
    plan = centre_plan(dataset, np.arange(4), 1, 16)
    plan.windows[:] = [[0, 0, 8, 8], [0, 0, 9, 9], [1, 2, 4, 4], [0, 0, 8, 12]]
    pixels = Pixels((0,) * 3, (1 / 255,) * 3, torch.float32, CPU, enlarges_bicubic=True)
    kind = choose_decoder(decoder, CPU)
    [batch] = Loader(dataset, pixels, kind).batches([plan])
    [usual] = Loader(dataset, LEVELS, kind).batches([plan])

    assert torch.equal(batch.images[[1, 3]], usual.images[[1, 3]])
    for row, whole in zip((0, 2), CpuDecoder(dataset, LEVELS, 1).whole_images([0, 2]), strict=True):
        left, top, width, height = plan.windows[row]
        window = whole[None, :, top : top + height, left : left + width].float()
        expected = F.interpolate(window, 16, mode="bicubic").clamp(0, 255)[0]
        assert (batch.images[row] - expected).abs().mean() < 0.5
        assert not torch.equal(batch.images[row], usual.images[row])
