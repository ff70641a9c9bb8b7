"""`report.html`: one file that needs nothing else."""

from pathlib import Path

from markupsafe import escape

from stagestorm.judge.summary import Summary
from stagestorm.masking import MASK
from stagestorm.record.folder import write_whole
from stagestorm.record.reader import Recording
from stagestorm.report.html.against_load import against_load
from stagestorm.report.html.charts import timeline
from stagestorm.report.html.health import health
from stagestorm.report.html.page import render_page
from stagestorm.report.html.scan import scan
from stagestorm.report.repeat import from_saved_plan, saved_command
from stagestorm.report.text import printable

REPORT = "report.html"


def write_report(folder: Path, summary: Summary, recording: Recording | None = None) -> None:
    """Raises OSError, and then leaves no half of a file."""
    recording = recording or Recording.open(folder)
    manifest = recording.manifest
    outline, found = manifest.plan, scan(recording)
    over_time = timeline(found.tally, outline)
    command = saved_command(folder)
    page = render_page(
        "report.html.jinja",
        "report.js",
        summary=summary,
        manifest=manifest,
        bins=found.tally.bins,
        timeline=over_time,
        against_load=against_load(found.tally, found.latencies, outline, summary, over_time.faults),
        matrix=found.matrix,
        health=health(found.tally, manifest, summary),
        # Escaped here, since a command that was cut short like other text would not work.
        command=escape(printable(command or from_saved_plan(folder.absolute()))),
        command_was_saved=bool(command),
        mask=MASK,
    )
    write_whole(folder / REPORT, page.encode())
