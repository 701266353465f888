"""A real Alertmanager on the example's settings, with a local server in the place of PagerDuty and Slack."""

import contextlib
import json
import subprocess
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import yaml

import alerts
from tests.support.agent import eventually, free_port, process
from tests.support.prometheus import program

EXAMPLE = Path(alerts.__file__).with_name("alertmanager.yaml")


@contextlib.contextmanager
def serving(handler):
    """Yields the URL of a server on a free port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def alertmanager(home, wait=None):
    """Yields its URL and the bodies sent to "pagerduty", "slack" and a "webhook" that is added to the pager.

    `wait` replaces the example's group_wait and group_interval.
    """
    received = defaultdict(list)

    class Inbox(BaseHTTPRequestHandler):
        def do_POST(self):
            received[self.path[1:]].append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"ok")

        def log_message(self, *_):
            pass

    with serving(Inbox) as inbox:
        config = yaml.safe_load(EXAMPLE.read_text().replace("/etc/alertmanager/secrets/alert-receivers", str(home)))
        (home / "pagerduty-key").write_text("key")
        (home / "slack-webhook").write_text(f"{inbox}/slack")
        pager = next(receiver for receiver in config["receivers"] if receiver["name"] == "pager")
        pager["pagerduty_configs"][0]["url"] = f"{inbox}/pagerduty"
        pager["webhook_configs"] = [{"url": f"{inbox}/webhook"}]
        for route in (config["route"], *config["route"]["routes"]) if wait else ():
            route.update(group_wait=wait, group_interval=wait)
        (home / "alertmanager.yaml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        command = [
            program("prometheus-alertmanager"), f"--config.file={home / 'alertmanager.yaml'}",
            f"--storage.path={home / 'alertmanager'}", f"--web.listen-address={address}", "--cluster.listen-address=",
        ]  # fmt: skip
        with process(command, stderr=subprocess.DEVNULL):
            eventually(lambda: httpx.get(f"http://{address}/-/ready", trust_env=False).is_success)
            yield f"http://{address}", received
