"""`fastnoisy review` on the command line."""

import fastnoisy
from fastnoisy.cli.arguments import DataFolder, OutFolder
from fastnoisy.cli.printing import print_line


def review(data: DataFolder, out: OutFolder, /, port: int = 0) -> None:
    """Review an audit in the browser, and apply the decisions. The server listens on this machine only.

    Args:
        data: The data set's folder.
        out: The audit's folder, where the decisions are kept.
        port: The port on 127.0.0.1; 0 takes any free one.
    """
    progress = fastnoisy.review(data, out, port=port)
    print_line(
        "{reviewed:,} samples are reviewed, and {not_applied:,} decisions wait to be applied.".format(**progress)
    )
