"""Reads /metrics, the boards and a real Prometheus, as Grafana would."""

import json
import re
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from stagestorm.report.metrics.exporter import Scraper

GRAFANA = Path(__file__).parents[1] / "grafana"
BOARDS = {
    path.stem: json.loads(path.read_text(encoding="utf-8"))
    for path in sorted(GRAFANA.glob("dashboards/*.json"))
}


def exposed(sink):
    return generate_latest(Scraper(sink)).decode()


def parsed(text):
    """Values by metric, less its prefix, and then by its labels' values in their names' order."""
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            key = tuple(value for name, value in sorted(sample.labels.items()) if name != "run")
            found.setdefault(sample.name.removeprefix("stagestorm_"), {})[key] = sample.value
    return found


def read(sink):
    return parsed(exposed(sink))


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def queries_of(board):
    """Each as its title, its PromQL, and the text that names a series."""
    for panel in board["panels"]:
        for target in panel["targets"]:
            yield panel["title"], target["expr"], target["legendFormat"]
    for note in board["annotations"]["list"]:
        yield note["name"], note["expr"], f"{note['titleFormat']} {note['textFormat']}"


class Grafana:
    """Asks as Grafana does, with a scrape interval of 1s and this run and time range chosen."""

    def __init__(self, url, run, from_s, to_s):
        self.url, self.run, self.from_s, self.to_s = url, run, from_s, to_s

    def api(self, path, **params):
        return json.loads(get(f"{self.url}/api/v1/{path}?{urlencode(params)}"))["data"]

    def ask(self, expr, *, instant=False):
        """Each series as its labels and its values by time."""
        variables = {"run": self.run, "__rate_interval": "4s", "__interval": "1s"}
        variables["__range"] = f"{self.to_s - self.from_s}s"
        query = re.sub(r"\$(\w+)", lambda found: variables[found[1]], expr)
        if instant:
            data = self.api("query", query=query, time=self.to_s)
        else:
            data = self.api("query_range", query=query, start=self.from_s, end=self.to_s, step=1)
        return [
            (one["metric"], {at: float(value) for at, value in one.get("values") or [one["value"]]})
            for one in data["result"]
        ]

    def panel(self, board, title):
        """Its series by legend."""
        [panel] = [panel for panel in BOARDS[board]["panels"] if panel["title"] == title]
        return {
            legend_of(target["legendFormat"], labels): values
            for target in panel["targets"]
            for labels, values in self.ask(target["expr"], instant=target["instant"])
        }

    def number(self, board, title):
        [values] = self.panel(board, title).values()
        return values[self.to_s]


def legend_of(template, labels):
    return re.sub(r"\{\{(\w+)\}\}", lambda found: labels[found[1]], template)
