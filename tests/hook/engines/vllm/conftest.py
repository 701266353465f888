import sys

import pytest

from tests.support.models import published
from tests.support.vllm_cluster import start_worker


@pytest.fixture
def serve(folder, monkeypatch):
    """Serves a stand-in worker's steps in this process, and returns what it published."""
    monkeypatch.setenv("MOESCOPE_DIR", str(folder.root))

    def serve(worker, then=lambda: None, change=lambda: None):
        before = set(sys.modules)
        try:
            worker.serve(start_worker(worker, change))
            then()
        finally:
            for name in set(sys.modules) - before:
                if name.partition(".")[0] == "vllm":
                    del sys.modules[name]
        if hasattr(worker, "moescope"):
            worker.moescope.recorder.close()
        return next(iter(published(folder)), None)

    return serve


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name == "moescope"]
