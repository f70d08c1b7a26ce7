"""moto's S3 server on loopback, with a meter on what it sends and a way to break its answers."""

import logging
import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import fsspec
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


@contextmanager
def s3_server(bucket="bucket"):
    """Yield `sent`, the bytes of tars by access key, and `faults`, functions that each spoil one answer with a tar."""
    moto, state = DomainDispatcherApplication(create_backend_app), SimpleNamespace(sent={}, faults=[])

    def application(request, respond):
        body = b"".join(moto(request, respond))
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
