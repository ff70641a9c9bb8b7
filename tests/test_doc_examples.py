"""Runs the Python examples of the pages on Stageflow and its stages.

A page's examples are one program, and may use `await` at the top level. A `text` block right after
one is what it prints. An example that is only a fragment follows the line `<!-- fragment -->`.
"""

import ast
import asyncio
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS / "stageflow.md", *sorted(DOCS.glob("stages*.md"))]
EXAMPLE = re.compile(
    r"(?<!<!-- fragment -->\n)^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M
)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_the_page_says(page, capsys, monkeypatch):
    text, module = page.read_text(), ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    examples = list(EXAMPLE.finditer(text))
    assert examples
    for example in examples:
        # So that a traceback shows the page's own line.
        source = "\n" * text.count("\n", 0, example.start(1)) + example[1]
        code = compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, vars(module))):
            asyncio.run(result)
        printed = capsys.readouterr().out
        assert example[2] is None or printed.strip() == example[2].strip(), example[1]
