import numpy as np
import pytest
import torch
from helpers import DEVICE
from hypothesis import given
from hypothesis import strategies as st

from fastnoisy import FastnoisyError
from fastnoisy.kernels.crop_triton import crop_batch, layout_of

SCALE = torch.tensor([1.0, 0.5, 0.25], device=DEVICE) / 255
SHIFT = torch.tensor([0.0, -1.0, 1.0], device=DEVICE)


@given(seed=st.integers(0, 10_000), size=st.sampled_from([9, 16, 20]), dtype=st.sampled_from(["float32", "bfloat16"]))
def test_matches_interpolate(seed, size, dtype):
    rng, dtype = np.random.default_rng(seed), getattr(torch, dtype)
    sides = rng.integers(2, 45, (2, 2))
    planar, interleaved = (torch.from_numpy(rng.integers(256, size=(3, h, w), dtype=np.uint8)) for w, h in sides)
    images = [planar.to(DEVICE), interleaved.permute(1, 2, 0).contiguous().permute(2, 0, 1).to(DEVICE)]
    extents = rng.integers(1, sides + 1)
    windows, flips = np.hstack([rng.integers(sides - extents + 1), extents]), rng.random(2) < 0.5
    out = crop_batch(layout_of(images), windows, flips, size, SCALE, SHIFT, dtype)
    assert out.is_contiguous(memory_format=torch.channels_last)
    for actual, image, (x, y, w, h), flip in zip(out, images, windows, flips, strict=True):
        window = image[None, :, y : y + h, x : x + w].double()
        expected = torch.nn.functional.interpolate(window, (size, size), mode="bilinear", antialias=True)[0]
        expected = (expected.flip(2) if flip else expected) * SCALE[:, None, None] + SHIFT[:, None, None]
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4 if dtype == torch.float32 else 1e-2)


def test_window_outside_the_image_is_refused():
    image = torch.zeros(3, 8, 8, dtype=torch.uint8, device=DEVICE)
    with pytest.raises(FastnoisyError, match="inside"):
        crop_batch(layout_of([image]), np.array([[1, 0, 8, 8]]), np.array([False]), 4, SCALE, SHIFT, torch.float32)
