"""moto's S3 server on loopback, with a meter on what it sends and a way to break its answers."""

import logging
import os
import threading
from contextlib import contextmanager, nullcontext
from http import HTTPStatus
from types import SimpleNamespace
from unittest.mock import patch

import fsspec
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


@contextmanager
def s3_server(bucket="bucket"):
    """Start the server, point the environment at it with dummy credentials, and yield its state.

    fs         a client
    sent       the sizes of the tars that were served, by access key
    faults     functions that each spoil the body of one such answer
    requests   the method of every request
    intercept  None, or a function of a WSGI request and `forward`. It may change the request, or return an HTTP
               status to answer with. If it calls `forward` first, the request takes effect but its answer is lost.
    """
    moto = DomainDispatcherApplication(create_backend_app)
    state = SimpleNamespace(sent={}, faults=[], requests=[], intercept=None)
    condition_lock = threading.Lock()

    def forward(request, respond=lambda *_: None):
        # S3 checks a condition and writes in one step. moto does not, so such requests take turns.
        is_conditional = "HTTP_IF_MATCH" in request or "HTTP_IF_NONE_MATCH" in request
        with condition_lock if is_conditional else nullcontext():
            return b"".join(moto(request, respond))

    def application(request, respond):
        state.requests.append(request["REQUEST_METHOD"])
        if state.intercept and (status := state.intercept(request, forward)):
            respond(f"{status} {HTTPStatus(status).phrase}", [("Content-Length", "0")])
            return []
        body = forward(request, respond)
        if request["REQUEST_METHOD"] == "GET" and request["PATH_INFO"].endswith(".tar"):
            node = request["HTTP_AUTHORIZATION"].partition("Credential=")[2].partition("/")[0]
            state.sent.setdefault(node, []).append(len(body))
            body = state.faults.pop()(body) if state.faults else body
        return [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # botocore's retries sleep, and would hide whether ours work
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with patch.dict(os.environ, environment, clear=True):
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        state.fs = fsspec.filesystem("s3", use_listings_cache=False)
        state.fs.mkdir(bucket)
        try:
            yield state
        finally:
            server.shutdown()
