"""`fastnoisy embed` on the command line."""

from typing import Annotated

import tyro

import fastnoisy
from fastnoisy.cli.arguments import DataFolder
from fastnoisy.console import say


def embed(
    data: DataFolder,
    file: Annotated[str, tyro.conf.arg(metavar="FILE")],
    /,
    model: str | None = None,
    from_run: str | None = None,
    image_size: int | None = None,
) -> None:
    """Write each sample's features, with its path, as Parquet. Under torchrun, the ranks share the work.

    Args:
        data: The data set's folder.
        file: The Parquet file to write.
        model: The pretrained timm model that gives the features; the audit's DINOv2 if unset.
        from_run: Take the features from this run's best weights.
        image_size: Side of the model's input.
    """
    result = fastnoisy.embed(data, file, model=model, from_run=from_run, image_size=image_size)
    say("Wrote {width:,} features of each of {samples:,} samples to {file}.".format(**result))
