"""`fastnoisy train` on the command line."""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import fastnoisy
from fastnoisy.cli.arguments import DataFolder, RunFolder, Unprefixed
from fastnoisy.cli.estimate import print_estimate
from fastnoisy.cli.printing import show
from fastnoisy.console import say
from fastnoisy.settings import Settings, resolve


def command_for(arguments: list[str]) -> Callable[..., None]:
    """Return the command, with the defaults that a --recipe among the arguments sets."""
    defaults = _recipe_defaults(arguments)

    def train(
        data: DataFolder,
        run: RunFolder,
        /,
        recipe: str | None = None,
        dry_run: bool = False,
        json: bool = False,
        settings: Annotated[Settings, Unprefixed] = defaults,
    ) -> None:
        """Train a classifier, alone or under torchrun. The same command resumes.

        Args:
            data: The data set's folder.
            run: The folder for weights, checkpoints and metrics.
            recipe: A TOML file of settings, or the name of a shipped one. Flags override it.
            dry_run: Time a few steps and write nothing. Print the choices, the memory and the estimated time.
            json: Print the summary, or the estimate, as JSON.
        """
        result = fastnoisy.train(data, run, dry_run=dry_run, **asdict(settings))
        show(result, json, print_estimate if dry_run else _tell_result)

    return train


def _tell_result(summary: dict[str, Any]) -> None:
    say(f"The best val accuracy is {summary['best_val_accuracy']:.1%}, at epoch {summary['best_epoch']}.")
    if summary.get("teacher", {}).get("is_better"):
        say(
            f"The teacher with a linear head is better, at {summary['teacher']['val_accuracy']:.1%}. "
            "To use it, give `eval`, `predict` or `export` the flag --checkpoint teacher."
        )


def _recipe_defaults(arguments: list[str]) -> Settings:
    """Read --recipe ahead of the other flags, because it sets their defaults."""
    parser = argparse.ArgumentParser("fastnoisy train", add_help=False, allow_abbrev=False)
    parser.add_argument("--recipe")
    recipe = parser.parse_known_args(arguments)[0].recipe
    return Settings() if recipe is None else resolve(recipe, {})
