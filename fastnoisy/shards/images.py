"""Checking an image once, and rewriting it where the decoders would disagree on its pixels."""

import io
import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, UnidentifiedImageError

from fastnoisy.shards.colours import is_srgb, to_srgb, with_low_bits
from fastnoisy.shards.fingerprints import FEWEST_PIXELS, Miniature
from fastnoisy.shards.jpeg_headers import suits_hardware

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 512 * 2**20
MAX_JPEG_SIDE = 65_500
# Named, because Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "AVIF", "HEIF", "JPEG2000")
_JPEG = ("JPEG", "MPO")
_MOST_MINIATURE_PIXELS = 128**2
_NO_MINIATURE = Miniature(np.zeros((1, 1, 3), np.uint8), 1, 1)


class UnusableImageError(Exception):
    """The message is the reason for the quarantine."""


class StoredImage(NamedTuple):
    encoded: bytes
    extension: str
    width: int
    height: int
    miniature: Miniature = _NO_MINIATURE
    """Of the image as it came, before any shrinking. It is blank without `for_shard`."""


def prepare_image(encoded: bytes, max_side: int | None = None, *, for_shard: bool = False) -> StoredImage:
    """Decode the whole file, and return bytes that every decoder reads alike.

    `for_shard` adds what pays only for an image that is kept: a miniature, and a JPEG that suits the GPU's engine.
    """
    try:
        if not encoded:
            raise UnusableImageError("the file is empty")
        return _plain_jpeg(encoded, max_side, for_shard) or _normalise(encoded, max_side, for_shard)
    except (UnusableImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise UnusableImageError("the file is not an image in a known format") from None
    except Image.DecompressionBombError:
        raise UnusableImageError(f"the image is past the limit of {MAX_PIXELS} pixels") from None
    except Exception as error:  # Pillow's parsers raise many types on damaged files.
        raise UnusableImageError(f"the file cannot be decoded: {error}") from error


def _plain_jpeg(encoded: bytes, max_side: int | None, for_shard: bool) -> StoredImage | None:
    """Pass a flawless JPEG that needs no change, in a fraction of Pillow's time. Leave all else to Pillow."""
    if not encoded.startswith(b"\xff\xd8") or not encoded.endswith(b"\xff\xd9"):
        return None
    if for_shard and not suits_hardware(encoded):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(encoded)
        if colours not in ("YCbCr", "Gray") or width * height > MAX_PIXELS or max(width, height) > (max_side or 2**16):
            return None
        may_be_rotated = b"Exif\0" in encoded or b"tiff:Orientation" in encoded
        if may_be_rotated or b"ICC_PROFILE\0" in encoded:
            image = Image.open(io.BytesIO(encoded), formats=["JPEG"])
            if not _is_upright(image) or not is_srgb(image):
                return None
        if not for_shard:
            # At the smallest scale every coefficient is still read, which is what finds damage.
            simplejpeg.decode_jpeg(encoded, "GRAY", min_height=1, min_width=1, strict=True)
            return StoredImage(encoded, "jpg", width, height)
        side = min(width, height) // FEWEST_PIXELS
        factor = 8 if side >= 8 else 4 if side >= 4 else 2 if side >= 2 else 1
        rows, columns = height / factor, width / factor
        pixels = simplejpeg.decode_jpeg(
            encoded, fastupsample=True, min_height=math.ceil(rows), min_width=math.ceil(columns), strict=True
        )
    except (ValueError, KeyError):
        return None
    return StoredImage(encoded, "jpg", width, height, _miniature(pixels, rows, columns))


def _miniature(pixels: np.ndarray | Image.Image, height: float, width: float) -> Miniature:
    """Average large images down, since many miniatures are held at once."""
    if isinstance(pixels, np.ndarray):
        if height * width <= _MOST_MINIATURE_PIXELS:
            return Miniature(pixels, height, width)
        pixels = Image.fromarray(pixels)
    down, across = (max(1, int(side) // (2 * FEWEST_PIXELS)) for side in (height, width))
    pixels = pixels.reduce((across, down)) if down * across > 1 else pixels
    values = np.asarray(pixels)
    return Miniature(values if values.ndim == 3 else values[:, :, None].repeat(3, 2), height / down, width / across)


def _is_upright(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation, 1) == 1


@cache
def _register_heif() -> None:
    import pillow_heif  # only when a file needs it, since its codecs are slow to load

    pillow_heif.register_heif_opener()


def _normalise(encoded: bytes, max_side: int | None, for_shard: bool) -> StoredImage:
    Image.init()
    if encoded[4:8] == b"ftyp":
        _register_heif()
    image = Image.open(io.BytesIO(encoded), formats=[name for name in _FORMATS if name in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    shrink = max_side is not None and max(image.size) > max_side
    width, height = map(float, image.size)
    if shrink:
        # JPEG can decode at 1/2, 1/4 or 1/8 scale. Twice the final size leaves the resampling to the better filter.
        scale = 2 * (max_side or 0) / max(image.size)
        if drafted := image.draft(None, (max(1, int(image.width * scale)), max(1, int(image.height * scale)))):
            width, height = drafted[1][2:]
    image.load()
    if not shrink and _is_ordinary(image, encoded):
        miniature = _miniature(image, height, width) if for_shard else _NO_MINIATURE
        if image.format not in _JPEG:
            return StoredImage(encoded, "png", *image.size, miniature)
        encoded = _as_baseline(image) if for_shard and not suits_hardware(encoded) else encoded
        return StoredImage(encoded, "jpg", *image.size, miniature)

    lossy = shrink or image.format in (*_JPEG, "WEBP", "AVIF", "HEIF")
    pixels = to_srgb(ImageOps.exif_transpose(with_low_bits(image, encoded)))
    if pixels.size != image.size:
        width, height = height, width
    miniature = _miniature(pixels, height, width) if for_shard else _NO_MINIATURE
    if max_side is not None:
        pixels = shrunk(pixels, max_side)
    pixels.info.clear()
    out = io.BytesIO()
    if lossy and max(pixels.size) <= MAX_JPEG_SIDE:
        pixels.save(out, "JPEG", quality=90 if shrink else 95)
        return StoredImage(out.getvalue(), "jpg", *pixels.size, miniature)
    pixels.save(out, "PNG", compress_level=3)
    return StoredImage(out.getvalue(), "png", *pixels.size, miniature)


def _as_baseline(jpeg: Any) -> bytes:
    """Encode a JPEG again with its own quantisation, which keeps its pixels and its size almost as they were."""
    tables = [np.clip(table, 1, 255).tolist() for table in jpeg.quantization.values()]  # baseline's are of 8 bits
    out = io.BytesIO()
    jpeg.save(out, "JPEG", qtables=tables, subsampling=JpegImagePlugin.get_sampling(jpeg), comment=b"")
    return out.getvalue()


def shrunk(image: Image.Image, max_side: int) -> Image.Image:
    """Return the image with no side longer than `max_side`. Pillow's `thumbnail` can round a short side down to 0."""
    scale = max_side / max(image.size)
    if scale >= 1:
        return image
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def _is_ordinary(image: Image.Image, encoded: bytes) -> bool:
    """Say whether every decoder reads these bytes as the same upright, 8-bit, opaque sRGB pixels."""
    if image.mode not in ("RGB", "L") or not _is_upright(image) or not is_srgb(image):
        return False
    # Pillow forgives a missing end marker and bad PNG checksums. The C decoders do not.
    if image.format in _JPEG:
        is_ycbcr_or_grey = image.mode == "L" or image.info.get("adobe_transform", 1) == 1
        return is_ycbcr_or_grey and encoded.rfind(b"\xff\xd9") > encoded.rfind(b"\xff\xda")
    if image.format != "PNG" or "transparency" in image.info or getattr(image, "is_animated", False):
        return False
    try:
        Image.open(io.BytesIO(encoded)).verify()
    except (OSError, SyntaxError):
        return False
    bit_depth = encoded[24]
    return bit_depth == 8
