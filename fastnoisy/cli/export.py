"""`fastnoisy export` on the command line."""

import sys
from typing import Literal

import fastnoisy
from fastnoisy.cli.arguments import OutFolder, RunFolder


def export(
    run: RunFolder, out: OutFolder, /, onnx: bool = False, checkpoint: Literal["best", "last", "teacher"] = "best"
) -> None:
    """Write the classifier as a folder that timm loads.

    Args:
        run: The run's folder.
        out: The folder to write.
        onnx: Write model.onnx too.
        checkpoint: The weights that were best on val, the last ones, or auto's teacher with a linear head.
    """
    fastnoisy.export(run, out, onnx=onnx, checkpoint=checkpoint)
    print(f"Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True).", file=sys.stderr)
