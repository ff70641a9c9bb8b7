import asyncio
import socket

import psutil
import pytest

from stagestorm.cli.installation import doctor_command
from stagestorm.errors import SetupError
from stagestorm.processes.supervisor import Supervisor
from stagestorm.report.metrics import exporter as module
from watching import get


@pytest.fixture(autouse=True)
def usual_port(monkeypatch):
    """It is taken, as if by another Prometheus."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr(
            "stagestorm.report.metrics.prometheus._USUAL_PORT", server.getsockname()[1]
        )
        yield server.getsockname()[1]


def export(loaded, live, folder, said, meanwhile=lambda: None):
    async def run():
        with Supervisor() as supervisor:
            started = module.exporting(supervisor, loaded, live, folder, 0, True, said.append)
            async with started as exporter:
                await exporter.before_load()
                meanwhile()
                await exporter.after_load()
                return get(exporter.url)

    return asyncio.run(run())


def test_without_prometheus_the_run_says_so_and_goes_on(loaded, live, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "find_prometheus", lambda: None)
    said = []
    assert f'run="{tmp_path.name}"' in export(loaded, live, tmp_path, said)
    assert "Prometheus was not found" in said[0]


def test_a_prometheus_that_cannot_start_stops_the_run_and_leaves_nothing(
    loaded, live, tmp_path, monkeypatch
):
    broken = tmp_path / "broken"
    broken.write_text("#!/bin/sh\necho no space left; exit 1\n")
    broken.chmod(0o755)
    monkeypatch.setattr(module, "find_prometheus", lambda: str(broken))
    with pytest.raises(SetupError, match=r"prometheus exited with code 1\.\s+no space left"):
        export(loaded, live, tmp_path, [])
    assert list(tmp_path.iterdir()) == [broken]


@pytest.mark.long
def test_it_listens_on_loopback_alone_and_its_death_is_only_reported(
    loaded, live, tmp_path, prometheus, usual_port
):
    def kill():
        [server] = [p for p in psutil.Process().children() if str(tmp_path) in str(p.cmdline())]
        [address] = [c.laddr for c in server.net_connections() if c.status == psutil.CONN_LISTEN]
        assert address.ip == "127.0.0.1"
        assert address.port != usual_port
        assert said == [f"Prometheus is at http://127.0.0.1:{address.port}"]
        server.kill()

    said = []
    export(loaded, live, tmp_path, said, kill)
    assert "Prometheus has not stored the final totals. See logs/local-prometheus.log." in said


@pytest.mark.parametrize(
    ("script", "line"),
    [("echo prometheus, version 3.1.0 '(x)'", "(version 3.1.0)"), (None, "not found.")],
)
def test_doctor_reports_it_and_needs_it_not(tmp_path, monkeypatch, capsys, script, line):
    if script:
        (tmp_path / "prometheus").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "prometheus").chmod(0o755)
    monkeypatch.setattr("stagestorm.report.metrics.prometheus.search_path", lambda: str(tmp_path))
    monkeypatch.setenv("STAGESTORM_TOXIPROXY", "embedded")
    assert doctor_command(install=False) == 0
    lines = capsys.readouterr().out.splitlines()
    assert line in next(one for one in lines if one.startswith("prometheus"))
