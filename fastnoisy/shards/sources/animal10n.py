"""ANIMAL-10N: flat training/ and testing/ folders, in which a file's first character is its class."""

import re

from fastnoisy.shards.sources.listing import Columns, Draft, Listing, refuse_columns
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.rows import Row, Rows
from fastnoisy.shards.sources.walking import find_images
from fastnoisy.storage.files import entries
from fastnoisy.storage.urls import Place

CLASSES = ["cat", "lynx", "wolf", "coyote", "cheetah", "jaguar", "chimpanzee", "orangutan", "hamster", "guinea pig"]


def read(source: Place, columns: Columns, workers: int) -> Listing | None:
    if not {"training", "testing"} <= entries(source).keys():
        return None
    train = find_images(source / "training")
    test = find_images(source / "testing")
    # Plainly numbered images are not this layout: their labels are elsewhere.
    if not train or not all(re.fullmatch(r"[0-9][^0-9./][^/]*", name) for name in train + test):
        return None
    refuse_columns(source, columns)
    rows = [Row(f"training/{name}", "train", CLASSES[int(name[0])]) for name in train]
    rows += [Row(f"testing/{name}", "test", None, CLASSES[int(name[0])]) for name in test]
    return Draft(Rows.of(rows), "ANIMAL-10N", CLASSES).build(Files(source))
