"""A comparison in the terminal and in Markdown."""

from rich.console import Console
from rich.text import Text

from stagestorm.report.markdown import answer_markdown
from stagestorm.report.terminal import STYLES, print_table
from stagestorm.report.text import one_line
from stagestorm.search.compare import wording
from stagestorm.search.compare.comparison import Comparison

# GitHub takes a comment of 65,536 characters at most.
_MAX_MARKDOWN_ROWS = 300


def print_comparison(console: Console, found: Comparison) -> None:
    console.print(Text(wording.ANSWERS[found.verdict], f"bold {STYLES[found.verdict]}"))
    for line in (*found.reasons, wording.overview(found)):
        console.print(f"  {one_line(line)}")
    rows, more = wording.foremost(found)
    if rows:
        print_table(console, wording.table(rows))
    if more:
        console.print(f"{more} --html, --markdown and --json have them.")
    if found.warnings:
        console.print()
    for warning in found.warnings:
        console.print(Text.assemble(("Warning: ", "yellow"), one_line(warning)))


def markdown(found: Comparison) -> str:
    (rows, more), every = wording.foremost(found), wording.in_order(found)
    lines = [*found.reasons, wording.overview(found), *(f"Warning: {w}" for w in found.warnings)]
    if more:
        lines.append(more)
    if len(every) > _MAX_MARKDOWN_ROWS:
        lines.append(f"Only {_MAX_MARKDOWN_ROWS} rows are listed. The JSON has them all.")
    tables = wording.table(rows), wording.table(every[:_MAX_MARKDOWN_ROWS])
    return answer_markdown(found.verdict, wording.ANSWERS[found.verdict], lines, *tables)
