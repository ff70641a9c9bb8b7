"""Escapes text from users and targets, so that no terminal or CI server acts on it."""

import json
import re
import unicodedata

# Controls, format characters such as those that reverse text, surrogates and line separators.
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_NOT_IN_XML = "\ufffe\uffff"
# One character of each thing that a CI server obeys in a log. Some can turn a failed job green.
_CI_COMMAND = re.compile(
    r"""(?<=\#) \# (?=\w*\[)              # Anywhere in a line: Azure, TeamCity and GitHub.
      | ^ [^\S\n]* : (?=:[a-z].*::)       # At its start, however far indented: GitHub.
      | \[ (?=\[ATTACHMENT\|)             # In JUnit's output: Jenkins and GitLab.""",
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
)


def printable(text: str) -> str:
    """Text with nothing that a terminal or CI would take for a command, or that XML forbids."""
    shown = "".join(
        char.encode("unicode_escape").decode()
        if char != "\n"
        and (char in _NOT_IN_XML or unicodedata.category(char) in _UNSAFE_CATEGORIES)
        else char
        for char in text
    )
    return _escape_ci_commands(shown, "\\x{:02x}")


def one_line(text: str) -> str:
    """Printable text with no line breaks, so that it cannot imitate a verdict's line."""
    return printable(text.replace("\n", "\\n"))


def printable_json(data: object) -> str:
    """JSON with CI commands escaped. It still parses to the same data."""
    return _escape_ci_commands(json.dumps(data, indent=2), "\\u{:04x}")


def _escape_ci_commands(text: str, escape: str) -> str:
    return _CI_COMMAND.sub(lambda found: found[0][:-1] + escape.format(ord(found[0][-1])), text)
