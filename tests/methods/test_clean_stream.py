"""Which verified samples a method may repeat as a stream of their own."""

import pytest
from life_cycle import add, photos, review, train


@pytest.mark.parametrize(("verified", "reviewed"), [(0, 1), (0, 40), (1, 0)])
def test_a_few_or_reviewed_samples_make_no_clean_stream(tmp_path, verified, reviewed):
    samples = photos(range(verified), verified=True) + photos(range(verified, 60)) + photos(range(100, 103), "val")
    data = add(tmp_path, "a", samples)
    if reviewed:
        review(data, {f"a/{seed}.jpg": seed % 3 for seed in range(reviewed)})
    # With a clean stream, DAT would add half as many images again.
    assert train(data, tmp_path / "run", method="dat")["backbone_images"] == 60


def test_five_verified_samples_for_each_class_make_a_clean_stream(tmp_path):
    samples = photos(range(15), verified=True) + photos(range(15, 60)) + photos(range(100, 103), "val")
    assert train(add(tmp_path, "a", samples), tmp_path / "run", method="dat")["backbone_images"] == 90
