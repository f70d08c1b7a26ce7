"""`eval --report`: a run's scores, confusions and worst mistakes on one page."""

from typing import Any

from fastnoisy.reports import measures, plots, wording
from fastnoisy.reports.confusion import confusion_view
from fastnoisy.reports.pages import PageFile, data_url
from fastnoisy.reports.thumbnails import thumbnail
from fastnoisy.shards.dataset import Dataset
from fastnoisy.storage.urls import PathLike, concurrently
from fastnoisy.training.predictions import Predictions

_CURVE_POINTS = 100


class EvaluationPage:
    def __init__(self, path: PathLike) -> None:
        """Fail now, before the long pass, if the page may not be written."""
        self._file = PageFile(path, "eval", "Evaluation of a run")

    def write(self, run: str, result: dict[str, Any], headline: Predictions, dataset: Dataset) -> None:
        images = concurrently(lambda mistake: thumbnail(dataset, mistake["id"]), result["worst_mistakes"])
        self._file.write(
            "evaluation.html",
            run=run,
            result=result,
            wording=wording,
            coverage_plot=plots.coverage(measures.Coverage(headline).curve(_CURVE_POINTS), result["thresholds"]),
            calibration_plot=plots.calibration(measures.calibration_bins(headline)),
            confusion=confusion_view(*headline.confusions(), list(result["per_class"])),
            pictures=[data_url(image, "image/jpeg") for image in images],
        )
