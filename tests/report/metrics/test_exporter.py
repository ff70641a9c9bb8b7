import asyncio
import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client import generate_latest

from recordings import request
from stagestorm.errors import SetupError
from stagestorm.report.metrics.exporter import MAX_WAIT_S, Scraper, serve_metrics
from watching import parsed

AS_PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "1"}
FAILURE = ("KeyError", "error")


def connect(endpoint):
    return closing(HTTPConnection("127.0.0.1", endpoint.port, timeout=30))


def scrape(connection, headers=AS_PROMETHEUS):
    connection.request("GET", "/metrics", headers=headers)
    return parsed(connection.getresponse().read().decode())


def fail(sink, times):
    sink.requests([request("error", kind="KeyError")] * times)


def test_a_new_series_reads_zero_once_to_a_prometheus_that_was_watching(sink):
    with serve_metrics(sink, 0) as endpoint, connect(endpoint) as one, connect(endpoint) as person:
        scrape(one), scrape(person, {})
        fail(sink, 7)
        assert [scrape(one)["failures_total"][FAILURE] for _ in range(3)] == [0, 7, 7]
        assert scrape(person, {})["failures_total"][FAILURE] == 7
        with connect(endpoint) as reconnected:
            assert scrape(reconnected)["failures_total"][FAILURE] == 7


def test_the_run_waits_until_prometheus_has_the_totals(sink):
    async def end(endpoint, connection):
        said = []
        waiting = asyncio.create_task(
            endpoint.until_totals_are_scraped(said.append, asyncio.Event())
        )
        await asyncio.sleep(0.05)
        assert not waiting.done()
        while not (last := scrape(connection))["run_complete"][()]:
            pass
        await waiting
        assert last["failures_total"][FAILURE] == 7
        assert "missed" not in "".join(said)

    with serve_metrics(sink, 0) as endpoint, connect(endpoint) as connection:
        scrape(connection)
        fail(sink, 7)
        sink.finish()
        asyncio.run(end(endpoint, connection))


def test_a_prometheus_that_would_come_too_late_is_reported_and_not_waited_for(sink):
    scraper, said = Scraper(sink, iter([0, 60, 61]).__next__), []
    list(scraper.collect()), list(scraper.collect())
    with serve_metrics(sink, 0) as endpoint:
        endpoint.awaiting_totals.add(scraper)
        asyncio.run(endpoint.until_totals_are_scraped(said.append, asyncio.Event()))
    assert said == ["A Prometheus has missed the final totals. Have it scrape every second."]


def test_ctrl_c_cuts_the_wait_for_a_slow_prometheus(sink, monkeypatch):
    monkeypatch.setattr("stagestorm.report.metrics.exporter._WHEN_INTERRUPTED_S", 0.01)

    async def end(endpoint):
        interrupted = asyncio.Event()
        asyncio.get_running_loop().call_later(0.05, interrupted.set)
        async with asyncio.timeout(MAX_WAIT_S / 2):
            await endpoint.until_totals_are_scraped(said.append, interrupted)

    said = []
    with serve_metrics(sink, 0) as endpoint:
        endpoint.awaiting_totals.add(Scraper(sink))
        asyncio.run(end(endpoint))
    assert "Waiting up to 17s" in said[0]
    assert "missed the final totals" in said[1]


def test_the_run_waits_for_nobody_else(sink):
    said = []
    with serve_metrics(sink, 0) as endpoint, connect(endpoint) as person:
        scrape(person, {})
        sink.finish()
        asyncio.run(endpoint.until_totals_are_scraped(said.append, asyncio.Event()))
    assert said == []


@pytest.mark.parametrize(
    ("scrapes_s", "max_wait_s"),
    [([0], MAX_WAIT_S), ([69, 70], 4), ([50, 65], 12), ([0, 60], 0), ([-40, 20], 12)],
)
def test_the_wait_fits_the_scrape_interval(sink, scrapes_s, max_wait_s):
    scraper = Scraper(sink, iter([*scrapes_s, 70]).__next__)
    for _ in scrapes_s:
        list(scraper.collect())
    assert scraper.max_wait_s == max_wait_s


def test_a_slow_prometheus_gets_the_totals_in_one_scrape(sink):
    scraper = Scraper(sink, iter([0, 15]).__next__)
    scraper.is_prometheus = True
    generate_latest(scraper)
    fail(sink, 7)
    sink.finish()
    assert parsed(generate_latest(scraper).decode())["failures_total"][FAILURE] == 7


def test_a_connection_does_not_outlive_its_run(sink):
    with serve_metrics(sink, 0) as endpoint:
        connection = HTTPConnection("127.0.0.1", endpoint.port, timeout=30)
        scrape(connection)
    with closing(connection), pytest.raises(ConnectionError):
        scrape(connection)


def test_two_runs_both_get_a_port_on_loopback(sink):
    with serve_metrics(sink, None) as one, serve_metrics(sink, None) as other:
        assert one.port != other.port
        assert one.server_address[0] == other.server_address[0] == "127.0.0.1"


def test_a_port_that_was_asked_for_and_is_taken_is_an_error(sink):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SetupError, match="port"):
        serve_metrics(sink, taken.getsockname()[1]).__enter__()
