"""`fastnoisy embed`: a data set's features as a Parquet file, for the user's own code."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.distributed.world import join_world
from fastnoisy.errors import FastnoisyError
from fastnoisy.features import Features, stored_features
from fastnoisy.settings import AuditSettings, validate
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import SPLITS
from fastnoisy.storage.ownership import Output
from fastnoisy.storage.urls import PathLike, locate
from fastnoisy.training.trained import named_encoder


def embed(
    data: PathLike,
    file: PathLike,
    *,
    model: str | None = None,
    from_run: PathLike | None = None,
    image_size: int | None = None,
) -> dict[str, Any]:
    """Write the columns `path`, `split` and `features` (float32) for the samples of all splits.

    Under torchrun, every rank makes this call. After a kill, the same call resumes from the feature store.
    """
    validate(AuditSettings, {"model": model, "image_size": image_size})
    target = locate(file)
    if not target.name.endswith(".parquet"):
        raise FastnoisyError(f"`embed` writes Parquet. Name a file that ends in .parquet, in place of {target.name}.")
    dataset = Dataset(data)
    world = join_world()
    if not world.agrees_on(dataset.fingerprint):
        raise FastnoisyError(f"The ranks see different data sets at {dataset.folder}. Give every node the same copy.")
    output = Output(target.parent, "embed", name=target.name)
    world.on_main(lambda: output.check([target.name]))
    encoder = named_encoder(dataset, world, model, image_size, from_run)
    ids = np.sort(np.concatenate([dataset.split(name) for name in SPLITS]))
    features = stored_features(dataset, ids, encoder, world)

    def write() -> None:
        with output.replacing([target.name]) as stage:
            _write_parquet(stage / target.name, dataset, features)

    world.on_main(write)
    return {"samples": len(ids), "width": features.width, "model": encoder.model, "file": str(file)}


def _write_parquet(path: Path, dataset: Dataset, features: Features) -> None:
    schema = pa.schema({"path": pa.string(), "split": pa.string(), "features": pa.list_(pa.float32(), features.width)})
    keys = dataset.table("key")["key"]
    splits = dataset.column("split")
    with pq.ParquetWriter(path, schema, use_dictionary=["split"]) as writer:
        for ids, rows in features.blocks(features.ids):
            values = pa.FixedSizeListArray.from_arrays(rows.float().cpu().numpy().ravel(), features.width)
            writer.write_table(pa.table([keys.take(ids), pa.array(SPLITS).take(splits[ids]), values], schema=schema))
