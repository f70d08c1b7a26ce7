"""`fastnoisy shard` on the command line."""

from dataclasses import asdict
from typing import Annotated

import tyro

import fastnoisy
from fastnoisy.cli.arguments import DataFolder, Unprefixed
from fastnoisy.settings import ShardSettings


def shard(
    source: Annotated[str, tyro.conf.arg(metavar="SOURCE")],
    data: DataFolder,
    /,
    settings: Annotated[ShardSettings, Unprefixed],
) -> None:
    """Check labelled images, and write them as WebDataset shards.

    Args:
        source: A folder, a label table, a zip or tar, or Parquet files of images. A path or a URL.
        data: The new data set's folder.
    """
    fastnoisy.shard(source, data, **asdict(settings))
