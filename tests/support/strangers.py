"""Servers at a peer's address that are not that peer."""

import contextlib
from http.server import BaseHTTPRequestHandler

import httpx

from moescope.fleet.proof import ANSWER_HEADER
from tests.support.alertmanager import serving


@contextlib.contextmanager
def stranger(answer=lambda request: httpx.Response(200, json=[])):
    """A server that has taken over a peer's address. Yields its URL, and the requests that it has had."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append({"method": self.command, "url": self.path, "headers": dict(self.headers), "content": body})
            response = answer(requests[-1])
            self.send_response(response.status_code)
            self.send_header(ANSWER_HEADER, response.headers.get(ANSWER_HEADER, ""))
            self.end_headers()
            self.wfile.write(response.content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with serving(Handler) as url:
        yield url, requests


def passed_on(url, request):
    with httpx.Client(base_url=url, trust_env=False) as http:
        return http.request(**request)
