import os
import shutil
import tempfile
from pathlib import Path

import pytest

from moescope.exchange.folder import Folder


@pytest.fixture(scope="session", autouse=True)
def _own_state_for_wider_fixtures(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")
    parser.addoption("--require-programs", action="store_true", help="fail tests that skip for a missing program")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--require-programs") and "missing:" in str(report.longrepr):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


@pytest.fixture(autouse=True)
def _own_state(monkeypatch, tmp_path_factory):
    """Keeps tests away from the settings and the stored baselines of whoever runs them."""
    for name in list(os.environ):
        if name.startswith("MOESCOPE_") and name not in ("MOESCOPE_TEST_DATA", "MOESCOPE_RIGS"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session")
def test_data():
    """The folder that holds traces/ and crds/."""
    if not os.environ.get("MOESCOPE_TEST_DATA"):
        pytest.skip("MOESCOPE_TEST_DATA is not set")
    return Path(os.environ["MOESCOPE_TEST_DATA"])


@pytest.fixture
def folder():
    """An exchange folder that does not exist yet, in a place that other users can reach."""
    parent = Path(tempfile.mkdtemp(prefix="moescope-test-"))
    parent.chmod(0o755)
    yield Folder(parent / "exchange")
    shutil.rmtree(parent, ignore_errors=True)
