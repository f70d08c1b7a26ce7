import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as transforms

from fastnoisy.loading.augmentation import OPERATIONS, Augmentation, augment, draw_augmentation
from fastnoisy.loading.decoder import Pixels

PIXELS = Pixels((0.5, 0.4, 0.3), (0.2, 0.3, 0.25), torch.float32, torch.device("cpu"))


def augmented(levels, augmentation):
    images = PIXELS.normalise(levels)
    augment(images, augmentation, PIXELS.scale, PIXELS.shift)
    return (images - PIXELS.shift[:, None, None]) / PIXELS.scale[:, None, None] / 255


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (0, lambda x: x),
        (1, lambda x: transforms.rotate(x - 0.5, 22.5, transforms.InterpolationMode.BILINEAR) + 0.5),
        (6, lambda x: transforms.adjust_brightness(x, 1.45)),
        (7, lambda x: transforms.adjust_saturation(x, 1.45)),
        (8, lambda x: transforms.adjust_contrast(x, 1.45)),
        (11, lambda x: transforms.solarize(x, 0.5)),
        (12, transforms.autocontrast),
    ],
)
def test_operations_agree_with_torchvision(operation, expected):
    levels = torch.randint(20, 200, (2, 10, 10, 3), dtype=torch.uint8)
    ours = augmented(levels, Augmentation(np.full(2, operation), np.full(2, 0.5, np.float32)))
    torch.testing.assert_close(ours, expected(levels.permute(0, 3, 1, 2) / 255), atol=2e-3, rtol=0)


@given(seed=st.integers(0, 99), split=st.integers(1, 39))
def test_an_image_is_changed_the_same_way_in_any_batch(seed, split):
    levels, ids = torch.randint(256, (40, 8, 8, 3), dtype=torch.uint8), np.arange(40)
    whole = augmented(levels, draw_augmentation(ids, seed))
    part = augmented(levels[split:], draw_augmentation(ids[split:], seed))
    torch.testing.assert_close(part, whole[split:])
    assert whole.min() > -1e-5 and whole.max() < 1 + 1e-5


def test_every_operation_is_drawn():
    assert set(draw_augmentation(np.arange(500), 0).operations) == set(range(len(OPERATIONS)))
