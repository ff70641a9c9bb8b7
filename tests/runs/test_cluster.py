"""Real runs on a real three-node Ray cluster. The last test takes two of the nodes away."""

import re
import shutil

import psutil
import pytest

from cluster import HEAD, network
from command import Command, write_plan
from stagestorm.record.problems import NodeDown

pytestmark = pytest.mark.long

SHOP = """
import os, pathlib, aiohttp

PRICE = int(pathlib.Path("data/price.txt").read_text())

async def price(number):
    print("serving", os.environ.get("PRIVATE_TOKEN"), os.environ.get("OMP_NUM_THREADS"))
    async with aiohttp.request("GET", os.environ["WEB_URL"], raise_for_status=True):
        return -1 if int(number) % 7 == 0 else int(number) * PRICE
"""
PLAN = """
    seed: 5
    target: {function: "shop:price", actors: 3, timeout: 5s}
    services:
      web: {command: "{python} -m http.server {port} --bind 127.0.0.1", ready: /}
    dependencies: {web: {service: web, env: WEB_URL}}
    cases: cases.jsonl
    load: {phases: [{name: steady, rate: 30/s, duration: 10s}]}
    faults:
      - {name: refused, type: http_status, status: 503, dependency: web, start: 2s, duration: 2s}
      - {name: cut, type: disconnect, dependency: web, start: 6s, duration: 2s}
    expect: [wrong == 0]
"""
ECHO = """
    target: {function: "app:echo", actors: 3, timeout: 2s}
    load: {arrivals: uniform, phases: [{name: steady, rate: 30/s, duration: 20s}]}
"""


@pytest.fixture(scope="module")
def cluster():
    with network() as made:
        for _ in range(3):
            made.start_ray(made.add(), cpus=2)
        yield made


@pytest.fixture
def folder(cluster, tmp_path):
    """One that only the head can see."""
    made = cluster.folder / tmp_path.name[-12:]
    made.mkdir()
    yield made
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)


def start(cluster, folder, plan, *args, **env):
    head = cluster.machines[0]
    arguments = ("run", "plan.yaml", "--out", "out", *args)
    return Command(write_plan(folder, plan), *arguments, env=head.env | env, prefix=head.prefix)


def until_running(run):
    run.until(lambda: "Running." in run.stderr)


def our_listeners(machine):
    """Each with its command line. Ray's own ports are the cluster's to guard."""
    for line in machine.run("ss", "--no-header", "-ltnp").splitlines():
        command = " ".join(psutil.Process(int(re.search(r"pid=(\d+)", line)[1])).cmdline())
        if re.search(r"-m stagestorm(?!\S*\.ray_)|-proxy-metrics", command):
            yield command, line.split()[3].rpartition(":")[0]


def modes_of_our_folders(cluster, machine):
    """The scratch folders, which hold the code and cases, and any copy that Ray made of those."""
    ours = "(", "-name", "storm-*", "-o", "-name", "_ray_pkg_*", ")"
    options = "-ignore_readdir_race", *ours, "-prune", "!", "-empty", "-printf", "%m "
    return machine.run("find", cluster.folder, *options).split()


def open_shop(folder):
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "price.txt").write_text("3")
    (folder / "shop.py").write_text(SHOP)
    lines = (f'{{"input": "{n}", "expect": {{"$": {3 * n}}}}}\n' for n in range(20))
    (folder / "cases.jsonl").write_text("".join(lines))
    return folder


def test_three_nodes_send_the_same_requests_and_reach_the_same_verdict_as_one(cluster, folder):
    one = start(cluster, open_shop(folder / "one"), PLAN).finish()
    three = start(cluster, open_shop(folder / "three"), PLAN, "--ray", HEAD, PRIVATE_TOKEN="x" * 20)
    until_running(three)
    listening = [each for machine in cluster.machines for each in our_listeners(machine)]
    modes = [modes_of_our_folders(cluster, machine) for machine in cluster.machines]
    three.finish()

    assert one.code == three.code == 1, three.stderr
    assert one.summary["expectations"][0]["verdict"] == "fail"
    assert three.summary["expectations"][0]["verdict"] == "fail"
    assert three.manifest.problems == ()
    here, there = (run.table("requests").set_index("id").sort_index() for run in (one, three))
    assert here[["due_s", "case"]].equals(there[["due_s", "case"]])
    quiet = ~(there["due_s"].between(1, 5) | there["due_s"].between(5, 9))
    assert list(here["outcome"][quiet]) == list(there["outcome"][quiet])
    assert set(there["outcome"][quiet]) == {"ok", "wrong"}

    assert there["actor"].value_counts().to_dict() == {0: 100, 1: 100, 2: 100}
    for start_s in (2, 6):
        during = there[there["due_s"].between(start_s + 0.7, start_s + 1.3)]
        assert (set(during["outcome"]), set(during["actor"])) == ({"error"}, {0, 1, 2})

    offsets_s = [node["clock_offset_ms"] / 1000 for node in three.summary["nodes"]]
    assert offsets_s == pytest.approx([m.clock_offset_s for m in cluster.machines], abs=0.1)
    assert there["latency_ms"].between(0, 5000).all()
    calls, samples = three.table("calls"), three.table("resources")
    assert calls.query("status == 503")["at_s"].between(1.9, 5).all()
    assert samples["at_s"].between(-5, 60).all()
    assert {"actor-2", "locust-2", "node-2-http-proxy"} <= set(samples["process"])

    beyond_loopback = [line for line, host in listening if host != "127.0.0.1"]
    assert len(listening) > 6
    assert len(beyond_loopback) == 1
    assert "tunnel-server.json" in beyond_loopback[0]
    assert [set(each) for each in modes] == [{"700"}] * 3
    assert "serving None None" in (three.out / "logs" / "actor-2.log").read_text()
    cluster.until_clean()


def test_a_killed_actor_is_replaced_on_its_node(cluster, folder):
    plan = """
        target: {function: "app:takes_a_tenth", actors: 4, timeout: 5s}
        load: {arrivals: uniform, phases: [{name: steady, rate: 60/s, duration: 12s}]}
        faults:
          - {name: killed, type: kill_actor, actor: 3, start: 2s}
          - {name: slow, type: stage_delay, call: "app:takes_a_tenth", delay: 1ms, start: 4s,
             duration: 4s}
        expect: [lost < 10]
    """
    run = start(cluster, folder, plan, "--ray", "auto").finish()
    assert run.code == 0, run.stdout + run.stderr
    assert [node["actors"] for node in run.summary["nodes"]] == [[0, 1], [2, 3]]
    events = run.table("events").query("subject == 'actor-3'")
    assert list(events["type"]) == ["actor.killed", "actor.replaced"]
    assert events["at_s"].between(1.9, 13).all()
    assert set(run.table("requests").query("outcome == 'lost'")["actor"]) == {3}


def test_all_nodes_are_held_to_one_baseline_and_mask_a_secret_of_the_plan(cluster, folder):
    plan = """
        target: {function: "app:tells_its_process", actors: 3}
        cases: [{input: "${VENDOR_API_KEY}", consistent: true}]
        load: {arrivals: uniform, phases: [{name: steady, rate: 30/s, duration: 1s}]}
    """
    run = start(cluster, folder, plan, "--ray", HEAD, VENDOR_API_KEY="k" * 24).finish()
    assert (run.code, run.outcomes) == (1, {"ok": 10, "wrong": 20}), run.stdout + run.stderr
    assert set(run.table("requests")["input"].dropna().str.strip('"')) == {"***"}


def test_a_secret_of_the_shell_that_a_service_gives_away_is_masked(cluster, folder):
    serving = "echo $VENDOR_API_KEY > key; exec {python} -m http.server {port} -b 127.0.0.1"
    plan = f"""
        services: {{web: {{command: [sh, -c, "{serving}"], ready: /}}}}
        target: {{http: {{service: web, url: /key}}, actors: 3}}
        cases: [{{input: x, expect: {{$: nothing}}}}]
        load: {{arrivals: uniform, phases: [{{name: steady, rate: 6/s, duration: 1s}}]}}
    """
    run = start(cluster, folder, plan, "--ray", HEAD, VENDOR_API_KEY="k" * 24).finish()
    assert run.outcomes == {"wrong": 6}, run.stdout + run.stderr
    assert run.table("requests")["got"].str.contains("***", regex=False).all()


def test_a_call_from_a_node_to_another_machine_stops_the_run(cluster, folder):
    (folder / "calls.py").write_text(
        "import socket\ndef out(q): return socket.socket().connect_ex(('10.213.0.99', 443))"
    )
    run = start(cluster, folder, ECHO.replace("app:echo", "calls:out"), "--ray", HEAD).finish()
    assert run.code == 2, run.stdout + run.stderr
    assert re.search(r"On node-\d .*calls.py:2 tried to connect to 10.213.0.99:443", run.stderr)
    cluster.until_clean()


def test_a_cluster_that_is_too_small_is_refused(cluster, folder):
    run = start(cluster, folder, ECHO, "--ray", HEAD, "--set", "target.actors=7").finish()
    assert run.code == 2
    assert "this needs 7, and the cluster has" in run.stderr
    assert not run.out.exists()


def test_a_coordinator_that_is_killed_leaves_nothing_on_the_nodes(cluster, folder):
    run = start(cluster, folder, ECHO, "--ray", HEAD)
    until_running(run)
    assert cluster.leftovers()
    run.process.kill()
    run.process.wait()
    cluster.until_clean()


def test_nodes_that_die_or_vanish_are_reported_and_the_ledger_stays_whole(cluster, folder):
    fault = '    faults: [{type: stage_error, call: "app:echo", start: 4s, duration: 1s}]'
    run = start(cluster, folder, ECHO + fault, "--ray", HEAD)
    until_running(run)
    cluster.machines[1].power_off()
    cluster.machines[2].unplug()
    run.finish()
    assert run.code == 3
    down = [problem for problem in run.manifest.problems if isinstance(problem, NodeDown)]
    went_silent = {node.name: node.silent_s is not None for node in down}
    assert went_silent == {"node-1 (10.213.0.2)": False, "node-2 (10.213.0.3)": True}
    requests = run.table("requests")
    assert sorted(requests["id"]) == list(range(600))
    assert set(requests.query("id % 3 == 0 and not 3.5 < due_s < 7")["outcome"]) == {"ok"}
    assert set(requests.query("id % 3 != 0 and due_s > 18")["outcome"]) == {"unsent"}
    cluster.until_clean()
