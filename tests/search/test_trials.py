"""Which of its trials' messages a search shows."""

import io

from rich.console import Console

from stagestorm.report.progress import Progress
from stagestorm.search.trials import _NoticesOnly


def test_a_notice_is_shown_once_whatever_its_words_and_nothing_else_is():
    shown = io.StringIO()
    progress = _NoticesOnly(Progress(Console(file=shown)))
    for _ in range(2):
        progress.say("Warning signs: 40 requests over 2s. Starting…")
        progress.notify("Toxiproxy could not be built.")
    assert shown.getvalue() == "Toxiproxy could not be built.\n"
