"""Traces every network call of every process in a real run."""

import ipaddress
import re
import shutil

import pytest

from command import Command, write_plan

_ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')

# The demo with all its parts and faults, at a rate that tracing can keep up with.
SHORT_DEMO = [
    *("--set", "load.phases=[{rate: 10x, duration: 6s}]", "--set", "expect=[]"),
    *(f"--set=faults.{index}.start={1 + 1.5 * index}s" for index in range(3)),
    *(f"--set=faults.{index}.duration=1s" for index in range(3)),
]


@pytest.fixture
def traced(tmp_path):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    trace = tmp_path / "trace.txt"
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"

    def run(*args, env=None):
        prefix = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-o", trace]
        done = Command(tmp_path, *args, prefix=prefix, env=env).finish()
        lines = trace.read_text(errors="replace").splitlines()
        return done, [line for line in lines if _ADDRESS.search(line)]

    return run


def leaves_the_machine(call):
    address = ipaddress.ip_address("".join(_ADDRESS.findall(call)[0]))
    is_loopback = (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return not is_loopback or "port=htons(53)" in call


@pytest.mark.long
@pytest.mark.alone
def test_a_run_binds_and_connects_to_loopback_only(traced, toxiproxy):
    done, calls = traced("run", "demo-fragile", "--out", "out", *SHORT_DEMO)
    assert done.summary["proxy"] == "toxiproxy"
    assert min(done.outcomes["ok"], done.outcomes["wrong"]) > 0
    assert sum("bind(" in call for call in calls) > 10
    assert [call for call in calls if leaves_the_machine(call)] == []


def test_a_host_elsewhere_is_refused_before_any_look_up_or_connection(traced, tmp_path):
    write_plan(
        tmp_path,
        """
        target: {function: "app:echo"}
        dependencies: {db: {upstream: "postgres://me:hunter22@db.invalid/shop", env: DB}}
        load: {phases: [{rate: 1/s, duration: 1s}]}
        """,
    )
    refused, calls = traced("run", "plan.yaml")
    assert (refused.code, "--allow-host db.invalid" in refused.stderr) == (2, True)
    assert "hunter22" not in refused.stderr
    assert [call for call in calls if "connect(" in call or leaves_the_machine(call)] == []
