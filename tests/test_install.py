import os
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx

from moescope.exchange.presence import ADDRESS, read_notice
from tests.support.agent import eventually, process

ROOT = Path(__file__).parents[1]


def test_the_demo_runs_from_a_wheel_without_torch(folder, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"moescope", "moescope_rebalance"}
    (site / "torch.py").write_text("raise ImportError('torch is not installed')")
    with (site / "moescope" / "server" / "page" / "index.html").open("a") as page:
        page.write("<!-- the wheel's own -->")
    command = [sys.executable, "-m", "moescope", "demo", "--dir", folder.root, "--listen", "127.0.0.1:0"]
    with process(
        command, cwd=site, env=os.environ | {"PYTHONPATH": str(site)}, stdout=subprocess.PIPE, text=True
    ) as demo:
        assert "replay" in demo.stdout.readline()
        with httpx.Client(base_url=read_notice(folder, ADDRESS), timeout=60, trust_env=False) as http:
            eventually(lambda: sum(http.get("/api/v1/heatmap").json().get("counts", [[]])[0]))
            eventually(lambda: http.get("/api/v1/status").json()["engines"][0]["check"])
            assert "the wheel's own" in http.get("/").text
    assert demo.returncode == 0
