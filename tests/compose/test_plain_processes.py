"""The stack's commands and settings, read from the Compose file and run with no containers."""

import json
import shutil
import subprocess
from contextlib import ExitStack, suppress

import psutil
import pytest

from cluster import network
from command import Command
from compose.plain import Plain
from compose.stack import ROOT, services

pytestmark = pytest.mark.long

OUTSIDE = ("chroma", "gcs_server", "raylet", "toxiproxy")
PROXIES = "http://127.0.0.1:8474/proxies"
COLLECTIONS = (
    "http://127.0.0.1:8000/api/v2/tenants/default_tenant/databases/default_database/collections"
)
QUERY = "http://ray-head:9090/api/v1/query?query="

# A quarter of the peak for 28 s in all, with the demo's own cases, faults and expectations.
SHORTER = {
    "load.base": "0.5/s",
    "load.phases.baseline.duration": "1s",
    "load.phases.busy": "{name: busy, rate: 40x, duration: 4s}",
    "load.phases.climb.duration": "1s",
    "load.phases.peak.duration": "22s",
    "faults.db-slow.start": "7s",
    "faults.db-slow.duration": "1s",
    "faults.db-hung.start": "10s",
    "faults.db-down.start": "19s",
    "faults.db-down.duration": "3s",
}


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    shutil.copytree(ROOT / "examples" / "pipeline", folder, dirs_exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def stack(tmp_path_factory, plans, toxiproxy):
    """All but Grafana, each healthy by its own check."""
    need("prometheus", "promtool", "wget")
    described, folder = services(STAGESTORM_PLANS=str(plans)), tmp_path_factory.mktemp("stack")
    (folder / "bin").mkdir()
    (folder / "bin" / "toxiproxy-server").symlink_to(toxiproxy)
    entry_points = {"toxiproxy": "toxiproxy-server", "chroma": "chroma", "prometheus": "prometheus"}
    with network() as made, ExitStack() as started:
        machines = {"ray-head": made.add(), "ray-worker": made.add()}
        hosts = [f"{machine.host} {name}\n" for name, machine in machines.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *hosts]))
        running = {}
        for name in ("ray-head", *entry_points, "ray-worker"):
            service = described[name]
            machine = machines[service.get("network_mode", name).removeprefix("service:")]
            plain = Plain(name, service, made.folder, folder, entry_points.get(name))
            running[name] = started.enter_context(plain.running(machine.prefix))
        yield running


def get(stack, url):
    command = [*stack["ray-head"].exec, "wget", "-q", "-O", "-", url]
    return json.loads(subprocess.check_output(command))


def in_the_head(stack, folder, *command):
    """It returns once the load is under way."""
    running = Command(folder, "--json", prefix=stack["ray-head"].exec, program=command)
    running.until(lambda: "Running." in running.stderr)
    return running


def ended(running, code):
    running.process.wait(180)  # Following its processes meanwhile would take CPU from them.
    assert running.finish().code == code, running.stderr
    summary = json.loads(running.stdout)
    assert (summary["proxy"], len(summary["nodes"])) == ("toxiproxy", 2)
    return summary


def names(processes):
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            found.add(process.name())
    return found


@pytest.mark.alone
def test_the_demo_runs_on_the_outside_ray_toxiproxy_and_chroma(stack, tmp_path):
    shorter = [f"--set={key}={value}" for key, value in SHORTER.items()]
    running = in_the_head(stack, tmp_path, "run-demo", *shorter)
    assert not any(name.startswith(OUTSIDE) for name in names(running.family))
    assert any(name.startswith("toxiproxy") for name in names(stack["ray-worker"].processes))
    assert any(name.endswith("-vectordb") for name in get(stack, PROXIES))

    summary = ended(running, 0)
    assert summary["windows"]["db-down"]["fallback_rate"] > 0.75, "both nodes must have felt it"
    assert (len(get(stack, COLLECTIONS)), get(stack, PROXIES)) == (1, {})
    scraped = get(stack, f"{QUERY}last_over_time(stagestorm_requests_total[5m])")["data"]["result"]
    demo = [series for series in scraped if series["metric"]["run"].endswith("-demo")]
    assert {s["metric"]["outcome"]: int(s["value"][1]) for s in demo} == summary["outcomes"]
    assert all(service.check_health() for service in stack.values())


def test_a_plan_in_the_mounted_folder_runs_and_is_saved_there(stack, plans, tmp_path):
    running = in_the_head(stack, tmp_path, "stagestorm", "run", "outage.yaml", "--ray", "auto")
    summary = ended(running, 1)  # This example hides its outage behind wrong answers.
    assert min(summary["outcomes"]["ok"], summary["outcomes"]["wrong"]) > 10
    assert list(plans.glob("runs/*-outage/report.html"))


def test_the_watch_profiles_prometheus_listens_on_loopback_only(tmp_path):
    need("prometheus", "promtool")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n")
    with network() as made:
        service, machine = services("watch")["watch-prometheus"], made.add()
        plain = Plain("host", service, made.folder, tmp_path, "prometheus")
        with plain.running(machine.prefix):
            listening = machine.run("ss", "--no-header", "-ltn").splitlines()
    assert [line.split()[3] for line in listening] == ["127.0.0.1:9090"]
