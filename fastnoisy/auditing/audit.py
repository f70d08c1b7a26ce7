"""`fastnoisy audit`: what is wrong with a split's labels and images."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastnoisy.auditing.evidence import Evidence, evidence_from_file, ids_in_splits
from fastnoisy.auditing.examination import examine, labels_to_fit
from fastnoisy.auditing.limits import check_size
from fastnoisy.auditing.outputs import CHECKSUMS, FILES, FINDINGS, SKETCHES, SUMMARY, audit_output
from fastnoisy.auditing.report import write_report
from fastnoisy.auditing.tables import write_duplicates, write_issues
from fastnoisy.distributed.world import join_world
from fastnoisy.errors import FastnoisyError
from fastnoisy.features import stored_features
from fastnoisy.settings import AuditSettings, validate
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.files import sha256, write_json
from fastnoisy.storage.locks import exclusive_for_ranks
from fastnoisy.storage.ownership import Output
from fastnoisy.storage.urls import PathLike, locate
from fastnoisy.training.trained import named_encoder

_PLACES = ("from_run", "features", "probabilities")


def audit(data: PathLike, out: PathLike, **options: Any) -> dict[str, Any]:
    """Check a split of `data`, write the tables and the review page to `out`, and return a summary.

    The options are the fields of `fastnoisy.settings.AuditSettings`. Under torchrun, every rank makes this call.
    """
    settings = _settings(options)
    dataset = Dataset(data)
    folder = locate(out)
    _check_dataset(dataset, settings.split)
    world = join_world()
    output = audit_output(folder)
    world.on_main(lambda: output.check(FILES))
    file = settings.features or settings.probabilities
    if file is not None:
        content = "features" if settings.features else "probabilities"

        def audit_file() -> dict[str, Any]:
            return _write(output, dataset, evidence_from_file(dataset, settings.split, locate(file), content), settings)

        with exclusive_for_ranks(folder, world.on_main):
            return world.on_main(audit_file)

    encoder = named_encoder(dataset, world, settings.model, settings.image_size, settings.from_run)
    if settings.from_run is None:  # the default depends on the device, and a refit must find these features again
        settings = replace(settings, model=encoder.model, image_size=encoder.image_size)
    with exclusive_for_ranks(folder, world.on_main):
        features = stored_features(dataset, ids_in_splits(dataset), encoder, world)
        evidence = Evidence(encoder.model, features.ids, features.blocks)
        return world.on_main(lambda: _write(output, dataset, evidence, settings))


def _settings(options: dict[str, Any]) -> AuditSettings:
    """Paths become absolute, so that a review can repeat the audit from any folder."""
    for name in _PLACES:
        if (value := options.get(name)) is None:
            continue
        if hasattr(value, "shape"):
            raise FastnoisyError(f"`{name}` names a file. For arrays in memory, call fastnoisy.find_label_issues.")
        place = locate(value)
        options[name] = os.path.abspath(place) if isinstance(place, Path) else str(place)
    settings = validate(AuditSettings, options)
    chosen = [name for name in (*_PLACES, "model", "image_size") if getattr(settings, name) is not None]
    if (settings.features or settings.probabilities) and len(chosen) > 1:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in chosen)
        raise FastnoisyError(f"{flags} do not go together: a file takes the place of the model. Keep one.")
    return settings


def _check_dataset(dataset: Dataset, split: str) -> None:
    check_size(len(dataset), len(dataset.classes))
    if not len(dataset.split(split)):
        raise FastnoisyError(f"{dataset.folder} has no {split} split. `fastnoisy inspect` lists those that it has.")
    labels_to_fit(dataset, split, ids_in_splits(dataset))  # it fails before the features are computed


def _write(output: Output, dataset: Dataset, evidence: Evidence, settings: AuditSettings) -> dict[str, Any]:
    findings, duplicates, sketches = examine(dataset, evidence, settings)
    summary = findings.about["summary"]
    with output.replacing(FILES) as stage:
        write_issues(stage / "issues.csv", dataset, findings)
        write_duplicates(stage / "near_duplicates.csv", dataset, findings, duplicates)
        write_report(stage, dataset, findings, sketches, settings.suspects)
        findings.write(stage / FINDINGS)
        np.save(stage / SKETCHES, sketches)
        write_json(stage / SUMMARY, summary | {field: sha256(stage / name) for name, field in CHECKSUMS.items()})
    return summary | {"report": str(output.folder / "report.html")}
