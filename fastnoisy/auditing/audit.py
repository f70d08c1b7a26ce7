"""`fastnoisy audit`: which training labels are wrong."""

from typing import Any

from fastnoisy.auditing.near_duplicates import find_near_duplicates
from fastnoisy.auditing.outputs import FILES, SUMMARY, audit_output
from fastnoisy.auditing.ranking import rank_labels
from fastnoisy.auditing.report import write_report, write_tables
from fastnoisy.distributed.world import join_world
from fastnoisy.errors import FastnoisyError
from fastnoisy.features import Features, stored_features
from fastnoisy.posterior import MAX_CLASSES
from fastnoisy.settings import AuditSettings, validate
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.files import sha256, write_json
from fastnoisy.storage.locks import exclusive_for_ranks
from fastnoisy.storage.urls import PathLike, locate
from fastnoisy.training.trained import named_encoder


def audit(data: PathLike, out: PathLike, **options: Any) -> dict[str, Any]:
    """Rank the given training labels of `data`, write the table and the review page to `out`, and return a summary.

    The options are the fields of `fastnoisy.settings.AuditSettings`. Under torchrun, every rank makes this call.
    """
    if options.get("from_run") is not None:
        options["from_run"] = str(options["from_run"])
    settings = validate(AuditSettings, options)
    dataset = Dataset(data)
    folder = locate(out)
    if len(dataset.classes) > MAX_CLASSES:
        raise FastnoisyError(f"An audit takes up to {MAX_CLASSES} classes, not {len(dataset.classes)}.")
    labels = dataset.labels.only(dataset.split("train"))
    if not len(labels.with_given()):
        raise FastnoisyError(f"No training sample of {dataset.folder} has a given label, so there is nothing to audit.")
    world = join_world()
    output = audit_output(folder)
    encoder = named_encoder(dataset, world, settings.model, settings.image_size, settings.from_run)

    def analyse(features: Features) -> dict[str, Any]:
        ranking = rank_labels(features.blocks, labels, len(dataset.classes))
        pairs, similarity = find_near_duplicates(features.blocks, labels.with_any())
        summary = {
            "samples": len(ranking.ids),
            "flagged": int(ranking.flagged.sum()),
            "noise_rate": float(1 - ranking.joint.trace(dtype=float) / ranking.joint.sum(dtype=float)),
            "verified": len(labels.with_verified()),
            "reviewed": int(labels.reviewed.sum()),
            "near_duplicates": len(pairs),
            "features": encoder.model,
            "label_version": dataset.label_version,
        }
        with output.replacing(FILES) as stage:
            write_tables(stage, dataset, ranking, pairs, similarity)
            write_report(stage, dataset, ranking, pairs, summary, settings.suspects)
            write_json(stage / SUMMARY, summary | {"issues_sha256": sha256(stage / "issues.csv")})
        return summary | {"report": str(folder / "report.html")}

    world.on_main(lambda: output.check(FILES))
    with exclusive_for_ranks(folder, world.on_main):
        features = stored_features(dataset, labels.with_any(), encoder, world)
        return world.on_main(lambda: analyse(features))
