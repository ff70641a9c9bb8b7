"""What Python's clients see of the run's proxy variables."""

import json
import subprocess
import sys

from forwarding import forwarding

_SEEN = """
import json, os, sys
import aiohttp.helpers
from stagestorm.inprocess import proxies

proxies.install(None)
import botocore.utils, httpx, requests.utils

def seen(url="https://api.test/"):
    return {
        "aiohttp": {k: str(v.proxy) for k, v in aiohttp.helpers.proxies_from_env().items()},
        "botocore": botocore.utils.get_environ_proxies(url),
        "httpx": httpx._utils.get_environment_proxies(),
        "requests": requests.utils.get_environ_proxies(url),
    }

at_first, exempt = seen(), seen("https://wiki.corp.test/")
os.environ["HTTPS_PROXY"] = "http://set-by-the-app:1"
print(json.dumps([at_first, exempt, seen(), os.environ["https_proxy"]]))
"""


def _seen(**own):
    with forwarding(**own) as proxy:
        output = subprocess.check_output([sys.executable, "-c", _SEEN], env=proxy.env, timeout=60)
    *seen, for_children = json.loads(output)
    assert for_children == proxy.env["https_proxy"]
    return *seen, for_children


def test_they_see_none_but_what_the_app_sets():
    at_first, _, changed, _ = _seen()
    assert at_first == {"aiohttp": {}, "botocore": {}, "httpx": {}, "requests": {}}
    assert changed["requests"] == {"https": "http://set-by-the-app:1"}


def test_they_see_ours_in_place_of_the_users_own_and_keep_the_users_exemptions():
    at_first, exempt, _, ours = _seen(HTTPS_PROXY="http://127.0.0.1:3128", no_proxy="corp.test")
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
