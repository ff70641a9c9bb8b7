"""`stagestorm boards`."""

from pathlib import Path

from stagestorm.errors import SetupError
from stagestorm.report.prometheus import copy_shipped, write_config
from stagestorm.report.text import printable


def boards_command(out: Path, metrics_port: int) -> None:
    if not 1 <= metrics_port <= 65535:
        raise SetupError(f"--metrics-port is {metrics_port}, and must be from 1 to 65535.")
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise SetupError(
                f"{out} already exists and is not an empty folder. Name a new folder, so that "
                "nothing of yours is overwritten."
            )
        for part in ("dashboards", "provisioning"):
            copy_shipped(part, out / part)
        write_config(out / "prometheus", metrics_port)
    except OSError as error:
        raise SetupError(f"The boards cannot be written: {error}") from None
    print(
        f"Wrote to {printable(str(out))}:\n"
        "  dashboards/    five boards to import into Grafana\n"
        f"  prometheus/    a config that scrapes 127.0.0.1:{metrics_port} each second, and rules\n"
        "  provisioning/  for a Grafana that loads its boards and data source from files\n"
        "Set the scrape interval of Grafana's data source to 1s, or short faults will blur."
    )
