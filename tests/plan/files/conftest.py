import re

import pytest

from stagestorm.errors import SetupError

# Each is given a table whose cells are parted by | and hold no commas.
SAVINGS = {
    "plain": lambda text: text.replace("|", ",").encode(),
    "bom and crlf": lambda text: text.replace("|", ",").replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": lambda text: text.replace("|", "\t").encode("utf-16"),
    "windows-1252": lambda text: text.replace("|", ";").encode("cp1252"),
    "sep line": lambda text: f"sep=;\n{text}".replace("|", ";").encode(),
    "decimal commas": lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text).replace("|", ";").encode(),
    "spaces": lambda text: text.replace("|", " , ").encode(),
    "blank rows": lambda text: text.replace("\n", "\n\n,,\n").replace("|", ",").encode(),
    "title": lambda text: f"Arrival times\nDate,2024-03-01\n\n{text}".replace("|", ",").encode(),
    "fence": lambda text: f"```csv\n{text}```\n".replace("|", ",").encode(),
    "capitals": lambda text: re.sub("^.*", lambda m: m[0].upper(), text).encode(),
    "headings": lambda text: re.sub("^.*", lambda m: m[0].replace("_", " ").title(), text).encode(),
}


@pytest.fixture(params=SAVINGS)
def saved(request):
    return SAVINGS[request.param]


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def write(content, suffix=".csv"):
        path = folder / f"file{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="module")
def problems():
    def problems(read, path, **options):
        with pytest.raises(SetupError) as caught:
            read(path, **options)
        assert {problem.file for problem in caught.value.problems} == {str(path)}
        return caught.value.problems

    return problems
