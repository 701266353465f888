import pytest

from tests.support.agent import eventually
from tests.support.kube import control_plane


@pytest.fixture(scope="session")
def _control_plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(_control_plane):
    """The one cluster, which each test leaves without a release."""
    yield _control_plane
    _control_plane.helm("uninstall", "moescope", "--ignore-not-found")


@pytest.fixture(scope="session")
def crds(test_data, _control_plane):
    """The Prometheus operator's real CRDs."""
    _control_plane.kubectl("create", "-f", test_data / "crds")
    eventually(lambda: _control_plane.kubectl("get", "podmonitors,prometheusrules", "-ojson"))
