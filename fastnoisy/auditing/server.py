"""The review server's routes, and the checks that keep other sites and other users of the machine out."""

import secrets
import sqlite3
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import pydantic
from annotated_types import MaxLen
from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from fastnoisy.auditing.desk import MOST_ON_PAGE, Change, Desk, View
from fastnoisy.auditing.page import SERVED_POLICY
from fastnoisy.auditing.session import Session
from fastnoisy.auditing.sketches import nearest_neighbours
from fastnoisy.errors import FastnoisyError
from fastnoisy.reports.thumbnails import THUMBNAIL_SIDE, thumbnail

T = TypeVar("T")

_LOOPBACK_NAMES = ["127.0.0.1", "localhost"]
"""With any port, since an SSH tunnel may change it. Another name means that a site has pointed its own at loopback."""
_REVIEWER_COOKIE = "fastnoisy_reviewer"
"""It tells browsers apart, so that each undoes its own steps. It grants nothing."""
_YEAR_SECONDS = 365 * 24 * 3600
_LARGEST_REQUEST = 2**20
_ENLARGED_SIDE = 1280
_NEIGHBOURS = 8
_HEADERS = {
    "Content-Security-Policy": f"{SERVED_POLICY}; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class _Sample:
    id: int


@dataclass(frozen=True)
class _Samples:
    ids: Annotated[list[int], MaxLen(MOST_ON_PAGE)]


@dataclass(frozen=True)
class _Step:
    decisions: Annotated[list[Change], MaxLen(MOST_ON_PAGE)]


_BODIES = {kind: pydantic.TypeAdapter(kind) for kind in (View, _Sample, _Samples, _Step)}


def _body(kind: type[T]) -> T:
    return _BODIES[kind].validate_python(request.get_json())  # type: ignore[index,return-value]


def _reviewer() -> str:
    return request.cookies.get(_REVIEWER_COOKIE, "")


def create_app(session: Session, token: str) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = _LARGEST_REQUEST
    _guard(app, token)
    _explain_errors(app)

    @app.get("/")
    def page() -> Response:
        response = Response(session.page(), mimetype="text/html")
        reviewer = _reviewer() or secrets.token_hex(8)
        response.set_cookie(_REVIEWER_COOKIE, reviewer, max_age=_YEAR_SECONDS, httponly=True, samesite="Lax")
        return response

    @app.get("/favicon.ico")
    def no_icon() -> tuple[str, int]:
        return "", 204

    def desk_for_reading() -> Desk:
        """Its images and sketches never change, so slow reads need not hold the others up."""
        with session.desk() as desk:
            return desk

    @app.get("/<any(thumbnails, images):size>/<int:sample>")
    def image(size: str, sample: int) -> Response:
        desk = desk_for_reading()
        if sample >= len(desk.findings):
            abort(404, "There is no such image.")
        side = _ENLARGED_SIDE if size == "images" else THUMBNAIL_SIDE
        response = Response(thumbnail(desk.dataset, sample, side), mimetype="image/jpeg")
        response.headers["Cache-Control"] = "private, max-age=86400"  # the address holds this server's token
        return response

    @app.post("/api/list")
    def list_page() -> dict[str, Any]:
        with session.desk() as desk:
            return desk.page_of(_body(View))

    @app.post("/api/status")
    def status() -> dict[str, Any]:
        return session.status(_reviewer(), _body(_Samples).ids)

    @app.post("/api/decide")
    def decide() -> dict[str, Any]:
        with session.desk() as desk:
            return {"conflicts": desk.decide(_reviewer(), _body(_Step).decisions)}

    @app.post("/api/undo")
    def undo() -> dict[str, Any]:
        with session.desk() as desk:
            return {"paths": desk.undo(_reviewer())}

    @app.post("/api/neighbours")
    def neighbours() -> dict[str, Any]:
        desk = desk_for_reading()
        [found] = nearest_neighbours(desk.sketches, desk.checked([_body(_Sample).id]), _NEIGHBOURS)
        with session.desk() as desk:
            return {"items": desk.items(desk.checked(found))}

    @app.post("/api/apply")
    def apply() -> dict[str, Any]:
        session.start_applying()
        return {}

    return app


def _guard(app: Flask, token: str) -> None:
    @app.before_request
    def check_request() -> None:
        host = request.headers.get("Host", "")
        name, _, port = host.partition(":")
        if name not in _LOOPBACK_NAMES or (port and not port.isdecimal()):
            abort(403, "Open this server as 127.0.0.1 or localhost.")
        origin = request.headers.get("Origin")
        if origin is not None and origin != f"http://{host}":
            abort(403, "This request comes from another site.")
        is_icon = request.endpoint == "no_icon"  # browsers ask for it on their own, and it is empty
        if not is_icon and not secrets.compare_digest(request.args.get("token", "").encode(), token.encode()):
            abort(403, "The token is missing or outdated. Open the address that `fastnoisy review` has printed.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response


def _explain_errors(app: Flask) -> None:
    """The page shows a failed request's text to the reviewer."""

    def text(message: object, status: int) -> Response:
        return Response(str(message), status, mimetype="text/plain")

    app.register_error_handler(HTTPException, lambda error: text(error.description, error.code))
    for mistake in (FastnoisyError, pydantic.ValidationError):
        app.register_error_handler(mistake, lambda error: text(error, 400))
    for fault in (sqlite3.Error, OSError):
        app.register_error_handler(fault, lambda error: text(f"That failed, and nothing has changed: {error}", 503))
