"""The mutating admission webhook. It admits every pod, and injects the labelled ones that it safely can."""

from __future__ import annotations

import argparse
import base64
import json
import logging
import signal
import socket
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from moescope.kube import injection
from moescope.kube.sidecar import Json, Options

_MAX_BODY = 4 << 20  # the API server's own limit on an object is 3 MiB
_log = logging.getLogger("moescope.webhook")


def review(request: Json, options: Options) -> Json:
    """The response to an AdmissionRequest."""
    response: Json = {"uid": request["uid"], "allowed": True}
    name = request.get("namespace")
    try:
        pod = request["object"]
        name = f"{name}/{pod['metadata'].get('name') or pod['metadata'].get('generateName')}"
        if injection.label(pod) != "true" or injection.is_injected(pod):
            return response
        injected, notes = injection.inject(pod, options)
        patch = [
            {"op": "add", "path": f"/{part}/{key}", "value": value}
            for part in ("metadata", "spec")
            for key, value in injected[part].items()
            if value != pod[part].get(key)
        ]
        response |= {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}
        _log.info("injected %r: %r", name, notes)
    except Exception as error:
        notes = [f"not injected: {error}"]
        _log.warning("did not inject %r: %r", name, str(error))
    return response | {"warnings": [f"moescope: {note}" for note in notes]}


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        self._answer(200, {"status": "ok"})

    def do_POST(self) -> None:
        try:
            length = int(self.headers["Content-Length"])
            if not 0 <= length <= _MAX_BODY:
                return self._answer(413, {"error": f"the limit is {_MAX_BODY} bytes"})
            response = review(json.loads(self.rfile.read(length))["request"], self.server.options)
        except (ValueError, TypeError, KeyError, RecursionError):
            return self._answer(400, {"error": "expected an AdmissionReview"})
        return self._answer(200, {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

    def _answer(self, status: int, content: Json) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes would drown the line that `review` logs for each pod."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 256  # a scale-up creates pods in bursts, and a dropped call is a pod without a sidecar

    def __init__(self, host: str, port: int, certificates: Path, options: Options) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.options, self._certificates = options, certificates
        super().__init__((host.strip("[]"), port), _Handler)

    def finish_request(self, request: Any, client_address: Any) -> None:
        # Read for each connection, so that a renewed certificate needs no restart.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._certificates / "tls.crt", self._certificates / "tls.key")
        request.settimeout(10)
        with context.wrap_socket(request, server_side=True) as secured:
            super().finish_request(secured, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.warning("a connection from %s failed: %r", client_address[0], sys.exception())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--certificates", type=Path, required=True, help="a folder with tls.crt and tls.key")
    parser.add_argument("--options", type=json.loads, required=True, help="the fields of sidecar.Options, as JSON")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # a container's first process has no default handler
    _Server(args.host, args.port, args.certificates, Options(**args.options)).serve_forever()


if __name__ == "__main__":
    main()
