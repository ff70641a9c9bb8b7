"""What Python's clients see of the run's proxy variables."""

import json
import subprocess
import sys

import pytest

from company import company_proxy
from forwarding import forwarding
from namespace import two_machines

_SEEN = """
import json, os, sys
import aiohttp.helpers
from stagestorm.outbound.inprocess.environment import hide_proxy_variables

hide_proxy_variables()
import botocore.utils, httpx, requests.utils

def seen(url="https://api.test/"):
    return {
        "aiohttp": {k: str(v.proxy) for k, v in aiohttp.helpers.proxies_from_env().items()},
        "botocore": botocore.utils.get_environ_proxies(url),
        "httpx": httpx._utils.get_environment_proxies(),
        "requests": requests.utils.get_environ_proxies(url),
    }

at_first, exempt = seen(), seen("https://wiki.corp.test/")
print(json.dumps([at_first, exempt, os.environ["https_proxy"]]))
"""


def _seen(**own):
    with forwarding(**own) as proxy:
        output = subprocess.check_output([sys.executable, "-c", _SEEN], env=proxy.env, timeout=60)
    *seen, for_children = json.loads(output)
    assert for_children == proxy.env["https_proxy"]
    return *seen, for_children


def test_they_see_none_if_the_user_has_none():
    at_first, _, _ = _seen()
    assert at_first == {"aiohttp": {}, "botocore": {}, "httpx": {}, "requests": {}}


def test_they_see_ours_in_place_of_the_users_own_and_keep_the_users_exemptions():
    at_first, exempt, ours = _seen(HTTPS_PROXY="http://127.0.0.1:3128", no_proxy="corp.test")
    expected = {"https": ours, "no": "corp.test,localhost,127.0.0.1"}
    assert at_first["requests"] == at_first["botocore"] == expected
    assert at_first["aiohttp"] == {"https": f"http://{ours.partition('@')[2]}"}
    assert at_first["httpx"] == {
        "https://": ours,
        "all://*corp.test": None,
        "all://localhost": None,
        "all://127.0.0.1": None,
    }
    assert exempt["requests"] == exempt["botocore"] == {}


_APP = """
import io, os, sys, urllib.error, urllib.request
from stagestorm.outbound.inprocess.environment import hide_proxy_variables

hide_proxy_variables()
import dotenv

{sets_it}
for host in ("api.vendor.test", "paid.test"):
    try:
        print(urllib.request.urlopen(f"http://{{host}}:{{sys.argv[2]}}/").status)
    except urllib.error.HTTPError as error:
        print(error.code)
"""


@pytest.mark.parametrize(
    "sets_it",
    [
        "os.environ['HTTP_PROXY'] = sys.argv[1]",
        "dotenv.load_dotenv(stream=io.StringIO(f'HTTP_PROXY={sys.argv[1]}'))",
        "dotenv.load_dotenv(stream=io.StringIO(f'http_proxy={sys.argv[1]}'), override=True)",
    ],
)
def test_a_proxy_that_the_app_sets_is_used_but_only_for_allowed_hosts(sets_it):
    with (
        two_machines() as (here, _),
        here.entered(),
        here.serving() as server,
        company_proxy() as company,
        forwarding(["api.vendor.test"]) as proxy,
    ):
        app = [sys.executable, "-c", _APP.format(sets_it=sets_it), company.url, str(server.port)]
        assert subprocess.check_output(app, env=proxy.env, timeout=60).split() == [b"200", b"403"]
        assert company.asked == [f"GET http://api.vendor.test:{server.port}/"]
        assert [note.fate for note in proxy.noted("paid.test")] == ["refused"]
