"""`fastnoisy predict` on the command line."""

from typing import Annotated, Literal

import tyro

from fastnoisy.cli.arguments import RunFolder


def predict(
    run: RunFolder,
    inputs: Annotated[list[str], tyro.conf.arg(metavar="INPUT...")],
    /,
    out: str | None = None,
    checkpoint: Literal["best", "last", "teacher"] = "best",
    use_given_label: bool = False,
) -> None:
    """Write each image's likeliest classes and their probabilities. Under torchrun, the ranks share the work.

    Args:
        run: The run's folder.
        inputs: Images, folders, zips, tars, a table of images, or a data set.
        out: A CSV or .parquet file to write, in place of CSV on stdout. After a kill, the same command resumes.
        checkpoint: The weights that were best on val, the last ones, or auto's teacher with a linear head.
        use_given_label: Let a table's or data set's label go into the prediction, through the run's Expert.
    """
    from fastnoisy.serving.prediction import Predictor  # unlike fastnoisy.predict, it builds no list of rows

    predictor = Predictor.load(run, inputs, checkpoint, out, use_given_label)
    if out is None:
        predictor.print()
    else:
        predictor.write(out)
