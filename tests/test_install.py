import os
import shutil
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
    command = [sys.executable, "-m", "moescope", "demo", "--dir", folder.root, "--listen", "127.0.0.1:0"]
    with process(
        command, cwd=site, env=os.environ | {"PYTHONPATH": str(site)}, stdout=subprocess.PIPE, text=True
    ) as demo:
        assert "replay" in demo.stdout.readline()
        with httpx.Client(base_url=read_notice(folder, ADDRESS), timeout=60, trust_env=False) as http:
            eventually(lambda: sum(http.get("/api/v1/heatmap").json().get("counts", [[]])[0]))
            assert "heatmap" in http.get("/").text and http.get("/page/app.js").is_success
            shutil.rmtree(site / "moescope" / "server" / "page")
            assert not http.get("/page/app.js").is_success  # So it was the wheel's.
    assert demo.returncode == 0
