"""Writing a source in miniature, and saying what was read of it. An image's bytes are its own path."""

from helpers import write_files

from fastnoisy.shards.format import SPLITS
from fastnoisy.shards.sources import read_source
from fastnoisy.shards.sources.listing import Columns


def files_of(images, others=None):
    return {name: name for name in images.split()} | (others or {})


def listing_of(folder, images, others=None, inner="", **columns):
    write_files(folder / "source", files_of(images, others))
    return read_source(folder / "source" / inner, Columns(**columns))


def described(listing):
    """Return "KEY SPLIT GIVEN" for each row, with - for no label."""
    names = [*listing.classes, "-"]
    rows = zip(listing.keys.to_pylist(), listing.split, listing.given, strict=True)
    return ", ".join(f"{key} {SPLITS[split]} {names[given]}" for key, split, given in rows)


def images_of(listing):
    return [listing.origin.read(key, place) for key, place in zip(listing.keys.to_pylist(), listing.place, strict=True)]
