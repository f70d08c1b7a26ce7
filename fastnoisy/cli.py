"""The command line. Each command is a thin call of the Python function of the same name."""

import argparse
import io
import json as json_module
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import fastnoisy
from fastnoisy.errors import FastnoisyError, PreemptedError
from fastnoisy.settings import AuditSettings, Settings, ShardSettings, resolve

_Unprefixed = tyro.conf.arg(name="")
_DataFolder = Annotated[str, tyro.conf.arg(metavar="DATA")]
_RunFolder = Annotated[str, tyro.conf.arg(metavar="RUN")]
_OutFolder = Annotated[str, tyro.conf.arg(metavar="OUT")]


def _show(result: Any, as_json: bool, printer: str) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(json_module.dumps(result))
    else:
        from fastnoisy import tables

        getattr(tables, printer)(result)


def _commands(defaults: Settings) -> dict[str, Callable[..., None]]:
    def demo(out: Path = Path("fastnoisy-demo")) -> None:
        """Compare four methods on noisy digits, and audit their labels. It needs no network and no GPU.

        Args:
            out: The folder for the shards, the runs and the audit's page.
        """
        _show(fastnoisy.demo(out), False, "print_demo")

    def shard(
        source: Annotated[str, tyro.conf.arg(metavar="SOURCE")],
        data: _DataFolder,
        /,
        settings: Annotated[ShardSettings, _Unprefixed],
    ) -> None:
        """Check labelled images, and write them as WebDataset shards.

        Args:
            source: Class folders, a label table, WebDataset tars, or a public data set's folder. A path or a URL.
            data: The new data set's folder.
        """
        fastnoisy.shard(source, data, **asdict(settings))

    def inspect(data: _DataFolder, /, verify: bool = False, json: bool = False) -> None:
        """Show a data set's counts, class balance and label noise.

        Args:
            data: The data set's folder.
            verify: Check every shard's checksum.
            json: Print one JSON object.
        """
        _show(fastnoisy.inspect(data, verify=verify), json, "print_inspection")

    def train(
        data: _DataFolder,
        run: _RunFolder,
        /,
        recipe: str | None = None,
        settings: Annotated[Settings, _Unprefixed] = defaults,
    ) -> None:
        """Train a classifier, alone or under torchrun. The same command resumes.

        Args:
            data: The data set's folder.
            run: The folder for weights, checkpoints and metrics.
            recipe: A TOML file of settings, or the name of a shipped one. Flags override it.
        """
        summary = fastnoisy.train(data, run, **asdict(settings))
        from fastnoisy.console import say

        say(f"The best val accuracy is {summary['best_val_accuracy']:.1%}, at epoch {summary['best_epoch']}.")

    def eval(
        run: _RunFolder,
        /,
        data: str | None = None,
        split: Literal["train", "val", "test"] = "test",
        checkpoint: Literal["best", "last"] = "best",
        json: bool = False,
    ) -> None:
        """Score a run.

        Args:
            run: The run's folder.
            data: A data set other than the run's own, or its own in a new place.
            split: The samples to score. Without --data, train gives the accuracy on the images trained on.
            checkpoint: The weights that were best on val, or the last ones.
            json: Print one JSON object.
        """
        _show(fastnoisy.eval(run, data=data, split=split, checkpoint=checkpoint), json, "print_evaluation")

    def predict(
        run: _RunFolder,
        inputs: Annotated[list[str], tyro.conf.arg(metavar="INPUT...")],
        /,
        out: str | None = None,
        checkpoint: Literal["best", "last"] = "best",
        use_given_label: bool = False,
    ) -> None:
        """Write each image's likeliest classes and their probabilities as CSV.

        Args:
            run: The run's folder.
            inputs: Images, folders, tars, a table with a `path` column, or a data set.
            out: The file to write, in place of stdout.
            checkpoint: The weights that were best on val, or the last ones.
            use_given_label: Let a table's or data set's label go into the prediction, through the run's Expert.
        """
        from fastnoisy.serving.prediction import Predictor  # it streams the rows that fastnoisy.predict collects

        predictor = Predictor.load(run, inputs, checkpoint, out, use_given_label)
        predictor.write(predictor.rows(), out)

    def audit(
        data: _DataFolder, out: _OutFolder, /, settings: Annotated[AuditSettings, _Unprefixed], json: bool = False
    ) -> None:
        """Find the wrong training labels, and write a table of them and a page for their review.

        Args:
            data: The data set's folder.
            out: The folder for the table, the page and the cached features.
            json: Print one JSON object.
        """
        _show(fastnoisy.audit(data, out, **asdict(settings)), json, "print_audit")

    def relabel(
        data: _DataFolder,
        file: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None,
        /,
        undo: bool = False,
        use: int | None = None,
        overrule: bool = False,
        json: bool = False,
    ) -> None:
        """Apply a review as a new label version. With DATA alone, list the versions.

        Args:
            data: The data set's folder.
            file: The decisions: a table with `path`, and `action` or `label`; or Label Studio's JSON export.
            undo: Go back to the version before the current one.
            use: Make this version the current one; 0 has the original labels.
            overrule: Apply also the decisions that later ones have replaced.
            json: Print one JSON object.
        """
        _show(fastnoisy.relabel(data, file, undo=undo, use=use, overrule=overrule), json, "print_versions")

    def export(
        run: _RunFolder, out: _OutFolder, /, onnx: bool = False, checkpoint: Literal["best", "last"] = "best"
    ) -> None:
        """Write the classifier as a folder that timm loads.

        Args:
            run: The run's folder.
            out: The folder to write.
            onnx: Write model.onnx too.
            checkpoint: The weights that were best on val, or the last ones.
        """
        fastnoisy.export(run, out, onnx=onnx, checkpoint=checkpoint)
        print(f"Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True).", file=sys.stderr)

    def compare(
        runs: Annotated[list[str], tyro.conf.arg(metavar="RUN...")],
        /,
        data: str | None = None,
        out: str = "compare.html",
        json: bool = False,
    ) -> None:
        """Print a table of finished runs, and write a page with their curves, confusions and features.

        Args:
            runs: The runs' folders. Those that differ only in their seed are averaged.
            data: A data set other than the runs' own, or their own in a new place.
            out: The page to write.
            json: Print one JSON object.
        """
        _show(fastnoisy.compare(*runs, data=data, out=out), json, "print_comparison")

    def doctor(data: Annotated[str | None, tyro.conf.arg(metavar="DATA")] = None, /, json: bool = False) -> None:
        """Try out the devices, decoders, engines, data and network, alone or under torchrun.

        Args:
            data: A data set that every rank should reach.
            json: Print one JSON object.
        """
        _show(report := fastnoisy.doctor(data), json, "print_diagnosis")
        if not report["ok"]:
            raise FastnoisyError("Training cannot run until the failed checks are mended.")

    commands = (demo, shard, inspect, train, eval, predict, audit, relabel, compare, export, doctor)
    return {command.__name__: command for command in commands}


def _recipe_defaults(arguments: list[str]) -> Settings:
    """Read --recipe ahead of the other flags, because it sets their defaults."""
    parser = argparse.ArgumentParser("fastnoisy train", add_help=False, allow_abbrev=False)
    parser.add_argument("--recipe")
    recipe = parser.parse_known_args(arguments)[0].recipe
    return Settings() if recipe is None else resolve(recipe, {})


def _fail(message: str, status: int = 1) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0" and status == 1:
        time.sleep(3)  # where all ranks meet the same mistake, torchrun stops this one once the first has reported it
    print(f"fastnoisy: {message}", file=sys.stderr, flush=True)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        os._exit(status)  # an orderly exit would wait for ranks that are in a collective
    sys.exit(status)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name must not crash the output in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        tyro.extras.subcommand_cli_from_dict(
            _commands(_recipe_defaults(arguments)),
            prog="fastnoisy",
            description=fastnoisy.__doc__,
            args=arguments or ["--help"],
        )
    except PreemptedError as error:
        _fail(str(error), 128 + error.signal)
    except FastnoisyError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.strerror}: {error.filename}" if error.filename else str(error))
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)
    except RuntimeError as error:
        if "gloo/transport" in str(error):
            time.sleep(5)  # the rank that has gone says why, and that should be the first thing that the user reads
            _fail(f"The connection to another rank failed. If that rank has stopped, its log says why. Gloo: {error}")
        if type(error).__name__ != "OutOfMemoryError":
            raise
        _fail("The GPU is out of memory. Raise --accumulation, which keeps the batch size, or lower --batch-size.")
