import pytest

from faults.http.proxy import Api, running


@pytest.fixture(scope="package")
def proxy():
    with running() as proxy:
        yield proxy


@pytest.fixture
def api(proxy):
    with Api(proxy) as api:
        yield api
