"""The mutating admission webhook. It admits every pod, and injects the labelled ones that it safely can."""

from __future__ import annotations

import argparse
import asyncio.sslproto
import base64
import json
import logging
import signal
import ssl
import sys
import threading
from functools import lru_cache
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect

from moescope.kube import injection
from moescope.kube.provision import Provisioner
from moescope.kube.sidecar import Json, Options
from moescope.server.guard import Guard
from moescope.server.listening import Listener, answering
from moescope.settings.files import written_at

_MAX_BODY = 4 << 20  # the API server's own limit on an object is 3 MiB
_BODY_SECONDS = 10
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


def create_app(options: Options, provisioner: Provisioner | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, max_bytes=_MAX_BODY)

    @app.get("/{_:path}")
    async def ready() -> Json:
        return {"status": "ok"}

    @app.post("/{_:path}")
    async def admit(request: Request) -> Response:
        try:
            asked = (await asyncio.wait_for(request.json(), _BODY_SECONDS))["request"]
            response = review(asked, options)
        except (ValueError, TypeError, KeyError, RecursionError, ClientDisconnect, TimeoutError):
            raise HTTPException(400, "expected an AdmissionReview", {"Connection": "close"}) from None
        if provisioner and not asked.get("dryRun"):
            provisioner.request(str(asked.get("namespace") or ""))
        answer = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        return Response(json.dumps(answer), media_type="application/json")

    return app


def _tls(certificates: Path) -> ssl.SSLContext:
    """Looks at the files in every handshake, so that a renewed certificate needs no restart."""
    files = certificates / "tls.crt", certificates / "tls.key"

    @lru_cache(maxsize=1)
    def loaded(*_written: int | None) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(*files)
        except OSError as error:
            _log.warning("cannot use the certificate in %s: %r", certificates, error)
        return context

    first = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    first.sni_callback = lambda connection, *_: setattr(connection, "context", loaded(*map(written_at, files)))
    return first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--certificates", type=Path, required=True, help="a folder with tls.crt and tls.key")
    parser.add_argument("--options", type=json.loads, required=True, help="the fields of sidecar.Options, as JSON")
    parser.add_argument("--provision", type=json.loads, help="`objects` and `owner` of a Provisioner, as JSON")
    parser.add_argument("--account", type=Path, help="the service account's folder, for --provision")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # asyncio gives each TLS connection a buffer of 256 KiB, which in all would be half of the chart's memory limit.
    asyncio.sslproto.SSLProtocol.max_size = 32 << 10
    provisioner = Provisioner(**args.provision, account=args.account) if args.provision else None
    app = create_app(Options(**args.options), provisioner)
    with answering(app, Listener(args.host, args.port), _tls(args.certificates)):
        threading.Event().wait()


if __name__ == "__main__":
    main()
