"""Whatever an image was, both decoders must read the stored bytes as the same upright RGB pixels."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import simplejpeg
import torch
from helpers import picture
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from torchvision.io import decode_image

import fastnoisy
from fastnoisy.distributed.world import World
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.loader import choose_decoder
from fastnoisy.loading.order import evaluation_plans
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.images import UnusableImageError, prepare_image
from fastnoisy.shards.jpeg_headers import suits_hardware
from fastnoisy.shards.sources import origins

BASE = picture(5, (32, 32))
GREY = BASE.convert("L")


def encoded(image, kind, **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def rotated(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(BASE.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def png(width, height, depth, pixels):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(pixels)) + chunk(b"IEND", b"")


def deep_grey(top, kind, dtype):
    return encoded(Image.fromarray((np.asarray(GREY) * (top / 255)).astype(dtype)), kind)


def heic(image, **options):
    out = io.BytesIO()
    pillow_heif.from_pillow(image).save(out, quality=95, **options)
    return out.getvalue()


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def display_p3():
    """Return sRGB's profile with the primaries of Display P3, which has the same white and the same curve."""
    profile = bytearray(SRGB)
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", SRGB, SRGB.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


RED = Image.new("RGB", (32, 32), (255, 0, 0))
RED_IN_P3 = Image.new("RGB", (32, 32), (234, 51, 35))
RGB12 = (np.asarray(BASE).astype(np.uint16) * 16).astype(">u2")
CASES = {
    "float": (deep_grey(1, "TIFF", np.float32), GREY),
    "float255": (deep_grey(255, "TIFF", np.float32), GREY),
    "grey12": (deep_grey(4095, "PNG", np.uint16), GREY),
    "grey12_tiff": (encoded(Image.fromarray(RGB12[..., 0].astype(np.uint16)), "TIFF"), BASE.getchannel(0)),
    "rgb12": (png(32, 32, 16, b"".join(b"\0" + row.tobytes() for row in RGB12)), BASE),
    "p3_jpeg": (encoded(RED_IN_P3, "JPEG", icc_profile=display_p3()), RED),
    "p3_png": (encoded(RED_IN_P3, "PNG", icc_profile=display_p3()), RED),
    "p3_heic": (heic(RED_IN_P3, icc_profile=display_p3()), RED),
    "srgb": (encoded(BASE, "JPEG", icc_profile=SRGB), BASE),
    "bad_profile": (encoded(BASE, "JPEG", icc_profile=b"junk"), BASE),
    "heic": (heic(BASE), BASE),
    "jpeg": (encoded(BASE, "JPEG"), BASE),
    "progressive": (encoded(BASE, "JPEG", progressive=True), BASE),
    "trailing": (encoded(BASE, "JPEG") + b"junk", BASE),
    "png": (encoded(BASE, "PNG"), BASE),
    "grey": (encoded(GREY, "JPEG"), GREY),
    "cmyk": (encoded(BASE.convert("CMYK"), "JPEG"), BASE),
    "rgb_coded": (encoded(BASE, "JPEG", keep_rgb=True), BASE),
    "palette": (encoded(BASE.quantize(), "PNG"), BASE),
    "grey16": (encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG"), GREY),
    "rgb16": (png(32, 32, 16, b"".join(b"\0" + row.repeat(2).tobytes() for row in np.asarray(BASE))), BASE),
    "transparent": (encoded(Image.new("RGBA", (32, 32)), "PNG"), Image.new("RGB", (32, 32), "white")),
    "bad_checksum": (encoded(BASE, "PNG")[:-16] + b"oops" + encoded(BASE, "PNG")[-12:], BASE),
    "rotated_jpeg": (rotated("JPEG"), BASE),
    "rotated_png": (rotated("PNG"), BASE),
    "gif": (encoded(BASE, "GIF"), BASE),
    "webp": (encoded(BASE, "WEBP"), BASE),
    "bmp": (encoded(BASE, "BMP"), BASE),
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for name, (content, _) in CASES.items():
        (folder / "source" / name).mkdir(parents=True)
        (folder / "source" / name / "x.jpg").write_bytes(content)
    assert fastnoisy.shard(folder / "source", folder / "data")["quarantined"] == 0
    return Dataset(folder / "data")


@pytest.mark.parametrize("decoder", ["torchvision", "dali"])
def test_decoders_see_the_intended_pixels(dataset, decoder):
    cpu, ids = torch.device("cpu"), np.arange(len(dataset))
    (plan,) = evaluation_plans(dataset, ids, Settings(eval_crop=1), 32, World(cpu))
    batch = choose_decoder(decoder, cpu)(dataset, Pixels((0,) * 3, (1 / 255,) * 3, torch.float32, cpu), 1).decode(plan)
    for label, pixels in zip(dataset.labels.given, batch.permute(0, 2, 3, 1).numpy(), strict=True):
        name = dataset.classes[label]
        assert np.abs(pixels - np.asarray(CASES[name][1].convert("RGB"))).mean() < 4, name


def test_ordinary_files_pass_through_untouched(dataset):
    stored = {
        dataset.classes[label]: dataset.read(sample).tobytes() for sample, label in enumerate(dataset.labels.given)
    }
    assert {name for name in CASES if stored[name] == CASES[name][0]} == {
        "jpeg",
        "trailing",
        "png",
        "grey",
        "srgb",
        "bad_profile",
    }


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (encoded(BASE, "EPS"), "not an image"),
        (encoded(picture(1, (200, 200)), "JPEG")[:-300], "truncated"),
        (png(12_000, 12_000, 8, b""), "limit"),
        (png(60_000, 60_000, 8, b""), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_get_a_reason(content, reason):
    with pytest.raises(UnusableImageError, match=reason):
        prepare_image(content)


@given(place=st.integers(0, 10_000), value=st.integers(0, 255), cut=st.booleans(), for_shard=st.booleans())
def test_whatever_passes_the_check_can_be_decoded(place, value, cut, for_shard):
    content = bytearray(CASES["jpeg"][0])
    content[place % len(content)] = value
    try:
        stored = prepare_image(
            bytes(content[: place % len(content)] + b"\xff\xd9" if cut else content), for_shard=for_shard
        )
    except UnusableImageError as error:
        assert str(error).startswith("the ")
    else:
        pixels = decode_image(torch.frombuffer(bytearray(stored.encoded), dtype=torch.uint8), "RGB")
        assert pixels.shape == (3, stored.height, stored.width)


@pytest.mark.parametrize(
    ("samples", "levels"),
    [
        (np.float32([0, 0.2, 1.02, np.nan, np.inf]), [0, 51, 255, 0, 255]),
        (np.float32([-2, 0, 3]), [0, 102, 255]),
        (np.int32([-1000, 0, 4000]), [0, 51, 255]),
        (np.uint16([0, 205, 1023]), [0, 51, 255]),
        (np.uint16([0, 0]), [0, 0]),
    ],
)
def test_the_range_of_deep_samples(samples, levels):
    stored = prepare_image(encoded(Image.fromarray(samples[None]), "TIFF"))
    assert np.asarray(Image.open(io.BytesIO(stored.encoded)))[0, :, 0].tolist() == levels


def test_file_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(origins, "MAX_FILE_BYTES", 100)
    BASE.save(tmp_path / "x.jpg")
    with pytest.raises(UnusableImageError, match="past the limit"):
        origins.Files(tmp_path).read("x.jpg", origins.NOWHERE)


@pytest.mark.parametrize(
    ("size", "expected"), [((800, 400), (64, 32)), ((3, 900), (1, 64)), ((600, 1), (64, 1)), ((64, 10), (64, 10))]
)
def test_max_side(tmp_path, size, expected):
    picture(2, size).save(tmp_path / "x.jpg")
    stored = prepare_image((tmp_path / "x.jpg").read_bytes(), 64)
    assert (stored.width, stored.height) == Image.open(io.BytesIO(stored.encoded)).size == expected
    assert (stored.encoded == (tmp_path / "x.jpg").read_bytes()) == (size == expected)


PHOTO = picture(3, (90, 70))
THUMBNAIL_EXIF = b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + CASES["jpeg"][0]


def subsampled(name):
    return simplejpeg.encode_jpeg(np.asarray(PHOTO), colorsubsampling=name)


@pytest.mark.parametrize(
    ("content", "suits"),
    [
        *((subsampled(name), name != "411") for name in ("444", "422", "420", "440", "411", "Gray")),
        (encoded(PHOTO, "JPEG", progressive=True), False),
        (encoded(PHOTO.convert("L"), "JPEG", progressive=True), False),
        (encoded(PHOTO, "JPEG", progressive=True, exif=THUMBNAIL_EXIF), False),
        (encoded(PHOTO, "JPEG", qtables=[[2] * 63 + [300]] * 2), False),
    ],
    ids=["444", "422", "420", "440", "411", "grey", "progressive", "grey progressive", "thumbnail", "extended"],
)
def test_shards_hold_jpegs_that_the_hardware_engine_takes(content, suits):
    stored = prepare_image(content, for_shard=True).encoded
    assert suits_hardware(stored)
    assert (stored == content) == suits
    before, after = (np.asarray(Image.open(io.BytesIO(jpeg)), float) for jpeg in (content, stored))
    assert np.abs(before - after).mean() < 1.5
    assert prepare_image(content).encoded == content


@pytest.mark.parametrize("max_side", [None, 8, 64])
def test_slivers_are_sharded(tmp_path, max_side):
    for number, size in enumerate([(600, 1), (1, 600), (1, 1), (20_000, 2)]):
        for extension in ("jpg", "png", "gif"):
            (tmp_path / "source" / extension).mkdir(parents=True, exist_ok=True)
            picture(number, size).save(tmp_path / "source" / extension / f"{number}.{extension}")
    report = fastnoisy.shard(tmp_path / "source", tmp_path / "data", max_side=max_side, noise="instance:0.2")
    assert (report["quarantined"], report["splits"]["train"]["samples"]) == (0, 12)
