"""Gives a namespace that the chart does not list the Service and the token that its pods need to find their peers."""

from __future__ import annotations

import json
import logging
import os
import re
import secrets
import ssl
import threading
from base64 import b64encode
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import urllib3

from moescope.errors import MoescopeError
from moescope.kube.sidecar import Json

_NAMESPACE = re.compile(r"[a-z0-9-]{1,63}")
_MAX_WAITING = 1000  # namespaces, which bounds the memory while the API server does not answer
_TIMEOUT_SECONDS = 10
_TOKEN_BYTES = 32
_ROLES = "/apis/rbac.authorization.k8s.io/v1/clusterroles"
_log = logging.getLogger("moescope.webhook")


class Provisioner:
    """Creates those of `objects` that a namespace lacks, and never changes one that exists.

    Each key of a Secret gets a random value, so a pod of one namespace learns no other's token. The ClusterRole `owner`
    owns what is created, so that it goes with the release. `account` is the service account's folder.
    """

    def __init__(self, objects: Sequence[Json], owner: str, account: Path) -> None:
        self._objects, self._owner, self._account = objects, owner, account
        self._waiting: set[str] = set()
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1)

    def request(self, namespace: str) -> None:
        """Returns at once, so that no pod waits. After a failure, the namespace's next pod tries again."""
        with self._lock:
            if _NAMESPACE.fullmatch(namespace) and namespace not in self._waiting and len(self._waiting) < _MAX_WAITING:
                self._waiting.add(namespace)
                self._worker.submit(self._provide, namespace)

    def _provide(self, namespace: str) -> None:
        with self._lock:
            self._waiting.discard(namespace)
        try:
            for wanted in self._objects:
                path = f"/api/v1/namespaces/{namespace}/{wanted['kind'].lower()}s/{wanted['metadata']['name']}"
                if self._call("GET", path) is None:
                    # RBAC can limit an apply to one name, unlike a create. Under Helm's name, Helm can take it over.
                    self._call("PATCH", f"{path}?fieldManager=helm", self._filled(wanted))
                    _log.info("created %s", path)
        except Exception as error:
            _log.warning("pods in %s may find no peers; add it to the chart's `namespaces`: %r", namespace, error)

    def _filled(self, wanted: Json) -> Json:
        if (role := self._call("GET", f"{_ROLES}/{self._owner}")) is None:
            raise MoescopeError("the release is being uninstalled")
        owner = {
            "apiVersion": role["apiVersion"],
            "kind": role["kind"],
            "name": self._owner,
            "uid": role["metadata"]["uid"],
        }
        filled = wanted | {"metadata": wanted["metadata"] | {"ownerReferences": [owner]}}
        if wanted["kind"] == "Secret":
            token = b64encode(secrets.token_urlsafe(_TOKEN_BYTES).encode()).decode()
            filled["data"] = dict.fromkeys(wanted["data"], token)
        return filled

    def _call(self, method: str, path: str, body: Json | None = None) -> Json | None:
        """The API server's answer, or None if a GET finds no such object."""
        address = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
        trust = ssl.create_default_context(cafile=self._account / "ca.crt")
        token = (self._account / "token").read_text().strip()  # The kubelet renews it.
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/apply-patch+yaml"}
        with urllib3.HTTPSConnectionPool(*address, ssl_context=trust, timeout=_TIMEOUT_SECONDS, retries=False) as api:
            answer = api.request(method, path, body=json.dumps(body) if body else None, headers=headers)
        if answer.status == 404 and method == "GET":
            return None
        if answer.status >= 300:
            raise MoescopeError(f"{method} {path} got status {answer.status}")
        found: Json = answer.json()
        return found
