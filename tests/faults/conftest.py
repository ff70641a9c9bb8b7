import pytest

from faults.sockets import Dependency, running
from stagestorm.processes.supervisor import Supervisor


@pytest.fixture(scope="module")
def supervisor():
    with Supervisor() as supervisor:
        yield supervisor


@pytest.fixture(scope="module", params=["toxiproxy", "embedded"])
def binary(request):
    """Holds the real server and the embedded one to the same tests."""
    return request.getfixturevalue("toxiproxy") if request.param == "toxiproxy" else None


@pytest.fixture(scope="module")
def server(supervisor, binary):
    with running(supervisor, binary) as server:
        yield server


@pytest.fixture
def db(server):
    with Dependency(server) as dependency:
        yield dependency
