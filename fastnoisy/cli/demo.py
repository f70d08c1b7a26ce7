"""`fastnoisy demo` on the command line."""

from pathlib import Path
from typing import Any

import fastnoisy
from fastnoisy.cli.audit import print_audit
from fastnoisy.cli.printing import print_line, print_table, show


def demo(out: Path = Path("fastnoisy-demo")) -> None:
    """Compare four methods on noisy digits, and audit their labels. It needs no network and no GPU.

    Args:
        out: The folder for the shards, the runs and the audit's page.
    """
    show(fastnoisy.demo(out), False, print_demo)


def print_demo(results: dict[str, dict[str, Any]]) -> None:
    print_line("Test accuracy on digits, with half of the given labels wrong:")
    rows = (
        (
            method,
            result["summary"]["labels_used"]["verified"],
            result["accuracy"],
            result["last_accuracy"],
            result.get("with_given_label", {}).get("accuracy"),
        )
        for method, result in results.items()
    )
    print_table(["method", "verified labels", "best on val", "last epoch", "with the given label"], rows)
    print_audit(results["auto"]["audit"])
