"""HTTP requests, to an agent, an engine or Prometheus. Credentials go only to the given address, and in no message."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING
from urllib.parse import unquote, urljoin, urlsplit

from moescope.errors import MoescopeError

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

_MAX_REDIRECTS = 10


def split_login(url: str, what: str) -> tuple[str, str | None]:
    """The URL without its "user:password@", and that login as the value of an Authorization header."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:  # Its text may quote the password.
        raise MoescopeError(f"{what} must be an http or https URL, such as http://host:port") from None
    login, _, host = parts.netloc.rpartition("@")
    basic = f"Basic {base64.b64encode(unquote(login).encode()).decode()}" if login else None
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}", basic


def checked_peer(peer: str) -> str:
    found = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", peer, re.ASCII)
    if not found or not 0 < int(found[1]) <= 65535:
        raise MoescopeError("give each peer as HOST:PORT, such as moescope-peers:9663 or [fd00::7]:9663")
    return peer


def bearer(token: str | None) -> str | None:
    """The value of an Authorization header."""
    token = (token or "").strip()
    if not token.isprintable():  # The library's own refusal would quote it.
        raise MoescopeError("the token or key holds a line break or another control character")
    return f"Bearer {token}" if token else None


def send(
    method: str,
    url: str,
    authorization: str | None,
    timeout: float,
    body: bytes | None = None,
    proxy: str = "",
    *,
    headers: dict[str, str] | None = None,
    verify: bool = True,
    wanted: Callable[[int, Mapping[str, str]], bool] = lambda *_: True,
) -> BaseHTTPResponse:
    """One request, with no retry and no redirect. Raises ConnectionError with the cause.

    The answer's body is read only if its status and headers are `wanted`.
    """
    import urllib3  # Here, since most commands need it only for some of their options.

    headers = {"Content-Type": "application/json", **(headers or {})}
    headers |= {"Authorization": authorization} if authorization else {}
    if not verify:
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    try:
        if proxy:
            proxy, login = split_login(proxy, "the proxy")
            pool = urllib3.ProxyManager(proxy, proxy_headers={"Proxy-Authorization": login} if login else None)
        with pool if proxy else urllib3.PoolManager(cert_reqs=None if verify else "CERT_NONE") as connections:
            response = connections.request(
                method, url, body, headers=headers, timeout=timeout, retries=False, preload_content=False
            )
            if wanted(response.status, response.headers):
                response.read(cache_content=True)
            else:
                response.close()
            return response
    except (urllib3.exceptions.HTTPError, ValueError) as error:
        raise ConnectionError(str(error.__cause__ or error)) from None


def fetch(url: str, authorization: str | None, timeout: float) -> BaseHTTPResponse:
    """A GET that honours the proxy variables, and follows redirects without the credentials."""
    from urllib.request import getproxies, proxy_bypass

    for _ in range(_MAX_REDIRECTS):
        parts = urlsplit(url)
        proxy = "" if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme, "")
        response = send("GET", url, authorization, timeout, proxy=proxy)
        if not (location := response.get_redirect_location()):
            break
        url, authorization = urljoin(url, location), None
    return response
