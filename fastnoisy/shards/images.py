"""Checking an image once, and rewriting it where the decoders would disagree on its pixels."""

import io
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 512 * 2**20
MAX_JPEG_SIDE = 65_500
# Named, because Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_JPEG = ("JPEG", "MPO")


class UnusableImageError(Exception):
    """The message is the reason for the quarantine."""


@dataclass(frozen=True)
class StoredImage:
    encoded: bytes
    extension: str
    width: int
    height: int


def prepare_image(encoded: bytes, max_side: int | None = None) -> StoredImage:
    """Decode the whole file and return what the shard stores for it."""
    try:
        if not encoded:
            raise UnusableImageError("the file is empty")
        return _plain_jpeg(encoded, max_side) or _normalise(encoded, max_side)
    except (UnusableImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise UnusableImageError("the file is not an image in a known format") from None
    except Image.DecompressionBombError:
        raise UnusableImageError(f"the image is past the limit of {MAX_PIXELS} pixels") from None
    except Exception as error:  # Pillow's parsers raise many types on damaged files.
        raise UnusableImageError(f"the file cannot be decoded: {error}") from error


def _plain_jpeg(encoded: bytes, max_side: int | None) -> StoredImage | None:
    """Pass a flawless JPEG that needs no change, in a fraction of Pillow's time. Leave all else to Pillow."""
    if not encoded.startswith(b"\xff\xd8") or not encoded.endswith(b"\xff\xd9"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(encoded)
        if colours not in ("YCbCr", "Gray") or width * height > MAX_PIXELS or max(width, height) > (max_side or 2**16):
            return None
        may_be_rotated = b"Exif\0" in encoded or b"tiff:Orientation" in encoded
        if may_be_rotated and not _is_upright(Image.open(io.BytesIO(encoded), formats=["JPEG"])):
            return None
        # At the smallest scale every coefficient is still read, which is what finds damage.
        simplejpeg.decode_jpeg(encoded, "GRAY", min_height=1, min_width=1, strict=True)
    except (ValueError, KeyError):
        return None
    return StoredImage(encoded, "jpg", width, height)


def _is_upright(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def _normalise(encoded: bytes, max_side: int | None) -> StoredImage:
    Image.init()
    image = Image.open(io.BytesIO(encoded), formats=[name for name in _FORMATS if name in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    shrink = max_side is not None and max(image.size) > max_side
    if shrink:
        # JPEG can decode at 1/2, 1/4 or 1/8 scale. Twice the final size leaves the resampling to the better filter.
        scale = 2 * (max_side or 0) / max(image.size)
        image.draft(None, (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
    image.load()
    if not shrink and _is_ordinary(image, encoded):
        return StoredImage(encoded, "jpg" if image.format in _JPEG else "png", *image.size)

    lossy = shrink or image.format in (*_JPEG, "WEBP", "AVIF")
    pixels = _to_rgb(ImageOps.exif_transpose(image))
    if max_side is not None:
        pixels = shrunk(pixels, max_side)
    pixels.info.clear()
    out = io.BytesIO()
    if lossy and max(pixels.size) <= MAX_JPEG_SIDE:
        pixels.save(out, "JPEG", quality=90 if shrink else 95)
        return StoredImage(out.getvalue(), "jpg", *pixels.size)
    pixels.save(out, "PNG", compress_level=3)
    return StoredImage(out.getvalue(), "png", *pixels.size)


def shrunk(image: Image.Image, max_side: int) -> Image.Image:
    """Return the image with no side longer than `max_side`. Pillow's `thumbnail` can round a short side down to 0."""
    scale = max_side / max(image.size)
    if scale >= 1:
        return image
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def _is_ordinary(image: Image.Image, encoded: bytes) -> bool:
    """Say whether every decoder reads these bytes as the same upright, 8-bit, opaque pixels."""
    if image.mode not in ("RGB", "L") or not _is_upright(image):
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


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # convert() would clip 16-bit grey to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
