"""`fastnoisy review`: an audit's page for all its samples, served on loopback."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import waitress

from fastnoisy.auditing.server import create_app
from fastnoisy.auditing.session import Session
from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.urls import PathLike

_HOST = "127.0.0.1"
_THREADS = 8
"""A browser asks for six images at a time."""


def review(data: PathLike, out: PathLike, *, port: int = 0) -> dict[str, Any]:
    """Print the address of the review of the audit in `out`, and serve it until Ctrl-C. Return how far it has come.

    With port 0, any free port is used.
    """
    with open_server(data, out, port) as (server, session, address):
        print(f"Review at {address}\nStop with Ctrl-C. Each decision is kept at once.", flush=True)
        server.run()  # it returns on Ctrl-C
        with session.desk() as desk:
            progress = desk.progress()
    return {
        "reviewed": progress["reviewed"],
        "not_applied": progress["counts"]["decided"],
        "noise_left": progress["noise_left"],
    }


@contextmanager
def open_server(data: PathLike, out: PathLike, port: int = 0) -> Iterator[tuple[Any, Session, str]]:
    """Yield a waitress server that listens but does not run yet, its session, and the page's address."""
    if not 0 <= port < 2**16:
        raise FastnoisyError(f"A port is a number from 0 to 65535, and not {port}.")
    token = secrets.token_urlsafe(24)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # thumbnails that wait their turn are no news
    with closing(Session(data, out)) as session:
        try:
            server = waitress.create_server(create_app(session, token), host=_HOST, port=port, threads=_THREADS)
        except OSError as error:
            raise FastnoisyError(f"Port {port} cannot be used ({error.strerror}). Choose another --port.") from None
        with closing(server):
            yield server, session, f"http://{_HOST}:{server.effective_port}/?token={token}"
