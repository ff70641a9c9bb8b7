"""Makes label values of text from users and targets: masked, printable, short and few."""

from collections.abc import Iterable

from stagestorm.masking import Secrets
from stagestorm.report.text import printable

OTHER = "(other)"
UNKNOWN = "(unknown)"
MAX_VALUES = 40
_LONGEST = 100


def label(text: str | None, secrets: Secrets) -> str:
    """Never empty, which to Prometheus would be no label at all."""
    return printable(secrets.excerpt(text, _LONGEST)).replace("\n", "\\n") if text else UNKNOWN


class Vocabulary(dict[str | None, str]):
    """The values of one label, by their text. The first so many keep their names."""

    def __init__(self, secrets: Secrets, first: Iterable[str] = ()) -> None:
        self._secrets = secrets
        for text in first:
            self.__missing__(text)

    def __missing__(self, text: str | None) -> str:
        if len(self) >= MAX_VALUES:
            return OTHER
        self[text] = value = label(text, self._secrets)
        return value
