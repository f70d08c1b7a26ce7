"""The command line: one file for each command, which is a thin call of the Python function of the same name."""

import io
import os
import signal
import sys
import time
from collections.abc import Callable

import tyro

import fastnoisy
from fastnoisy.cli import (
    audit,
    classes,
    compare,
    demo,
    doctor,
    embed,
    eval,
    export,
    inspect,
    predict,
    relabel,
    review,
    shard,
    train,
)
from fastnoisy.errors import FastnoisyError, PreemptedError


def _commands(arguments: list[str]) -> dict[str, Callable[..., None]]:
    return {
        "demo": demo.demo,
        "shard": shard.shard,
        "inspect": inspect.inspect,
        "train": train.command_for(arguments),
        "eval": eval.eval,
        "predict": predict.predict,
        "embed": embed.embed,
        "audit": audit.audit,
        "review": review.review,
        "relabel": relabel.relabel,
        "classes": classes.classes,
        "compare": compare.compare,
        "export": export.export,
        "doctor": doctor.doctor,
    }


def _fail(message: str, status: int = 1) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0" and status == 1:
        time.sleep(3)  # where all ranks meet the same mistake, torchrun stops this one once the first has reported it
    print(f"fastnoisy: {message}", file=sys.stderr, flush=True)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        os._exit(status)  # an orderly exit would wait for ranks that are in a collective
    sys.exit(status)


def main(arguments: list[str] | None = None) -> None:
    arguments = classes.join_repeated_lists(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name must not crash the output in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        tyro.extras.subcommand_cli_from_dict(
            _commands(arguments),
            prog="fastnoisy",
            description=fastnoisy.__doc__,
            args=arguments or ["--help"],
        )
    except PreemptedError as error:
        _fail(str(error), 128 + error.signal)
    except FastnoisyError as error:
        _fail(str(error))
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os._exit(128 + signal.SIGPIPE)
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
        _fail(
            "The GPU is out of memory. Add --cache off, raise --accumulation, which keeps the batch size, "
            "or lower --batch-size."
        )
