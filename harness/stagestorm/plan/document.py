"""YAML 1.2 as plain data that remembers which line each value came from."""

import io
import re
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.emitter import RoundTripEmitter
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import RoundTripRepresenter

from stagestorm.errors import KeyPath, Problem, SetupError
from stagestorm.plan.as_typed import KEY, is_pair
from stagestorm.plan.yaml_traps import all_comment, as_typed, role_of, split_numbers, strays, traps

MAX_DEPTH = 64
MAX_VALUES = 1_000_000

_TAG = "tag:yaml.org,2002:"
_TYPED = {f"{_TAG}{name}" for name in ("null", "bool", "int", "float")}
# A date stays as it was written: to a pipeline it is input text.
_TEXT = {f"{_TAG}{name}" for name in ("str", "timestamp", "value", "merge")}
# 007 and 02134 are order numbers and postcodes. As numbers they would lose their zeros.
_PADDED = re.compile(r"0\d+")
_MAX_NUMBER_LENGTH = 400


@dataclass
class Document:
    data: Any
    file: str | None = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    quoted: set[KeyPath] = field(default_factory=set)
    overridden: dict[KeyPath, str] = field(default_factory=dict)
    """The flag that set each of these keys, in the order that they were set."""

    problems: list[Problem] = field(default_factory=list)
    """Mistakes in the text that did not stop it from being read."""

    origins: dict[KeyPath, KeyPath] = field(default_factory=dict)
    """For each value that was copied from elsewhere in the document, the key of the original."""

    filled: dict[KeyPath, tuple[str, Any]] = field(default_factory=dict)
    """For each value that had a `${VAR}` in it, the text as written and the filled-in value."""

    def locate(self, problem: Problem) -> Problem:
        """The problem with the file and line of its key, or of the nearest key above it."""
        if problem.file is not None:
            return problem
        for copy, origin in self.origins.items():
            if problem.key[: len(copy)] == copy:
                problem = replace(problem, key=(*origin, *problem.key[len(copy) :]))
        parents = [problem.key[:length] for length in range(len(problem.key), -1, -1)]
        for key, flag in reversed(self.overridden.items()):
            made_it = key[: len(problem.key)] == problem.key and problem.key not in self.lines
            if key in parents or made_it:
                return replace(problem, file=flag)
        line = next((self.lines[key] for key in parents if key in self.lines), None)
        return replace(problem, file=self.file, line=line)

    def at(self, key: KeyPath) -> Any:
        value = self.data
        for step in key:
            value = value[step]
        return value

    def written_key(self, key: KeyPath) -> KeyPath:
        """Leaves out a last step that a shorthand stands for, as `http: URL` does for `url`."""
        return key if isinstance(self.at(key[:-1]), dict) else key[:-1]

    def rename(self, key: KeyPath, name: str) -> None:
        parent, new = self.at(key[:-1]), (*key[:-1], name)
        parent[name] = parent.pop(key[-1])
        for old, line in list(self.lines.items()):
            if old[: len(key)] == key:
                self.lines[(*new, *old[len(key) :])] = line


def parse_yaml(text: str, file: str | None, at: KeyPath = ()) -> Document:
    """`at` is where in a plan the text belongs, if it is one value, such as that of a `--set`."""
    document = Document(None, file)
    try:
        with warnings.catch_warnings(action="ignore"):
            yaml = YAML(typ="safe", pure=True)
            if (root := yaml.compose(text)) is not None:
                document.lines[()] = root.start_mark.line + 1
                if _size(root, {}) > MAX_VALUES:
                    message = f"has over {MAX_VALUES:,} values once aliases are expanded."
                    raise SetupError(Problem(message, file=file))
                document.data = _YamlReader(document, yaml, text, at).read(root, ())
            elif role_of(at) and text.strip():
                document.data = text.strip()  # YAML takes all of `#1` for a comment.
    except MarkedYAMLError as error:
        raise SetupError(_syntax_problem(error, text, file)) from None
    except RecursionError:
        message = f"is nested more than {MAX_DEPTH} deep, or holds itself."
        raise SetupError(Problem(message, file=file)) from None
    # The parser raises the last three for a bad escape or a bad %YAML line.
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        first_line = str(error).splitlines()[0]
        raise SetupError(Problem(f"is not valid YAML: {first_line}.", file=file)) from None
    return document


class _Representer(RoundTripRepresenter):
    def mapping(self, data: dict[str, Any]) -> Node:
        """A number, a boolean or a null is written as it was typed."""
        if is_pair(data) and not isinstance(data[KEY][1], str | dict | list):
            text = data[KEY][0]
            tag = self.dumper.resolver.resolve(ScalarNode, text, (True, False))
            if str(tag) in _TYPED and parse_yaml(text, None).data == data[KEY][1]:
                return self.represent_scalar(tag, text)
        return self.represent_dict(data)


_Representer.add_representer(dict, _Representer.mapping)


class _Emitter(RoundTripEmitter):
    """Writes a control character by its code, since a check may not hold `\\b` or `\\times`."""

    ESCAPE_REPLACEMENTS = {"\n": "n", '"': '"', "\\": "\\"}


def dump_yaml(data: Any) -> str:
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.Representer, yaml.Emitter = _Representer, _Emitter
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = 1000
    yaml.dump(data, text)
    return text.getvalue()


def _size(node: Node, known: dict[int, int]) -> int:
    """How many values the node expands to, found without expanding it."""
    if isinstance(node, ScalarNode):
        return 1
    if id(node) not in known:
        items = node.value if isinstance(node, SequenceNode) else [v for _, v in node.value]
        known[id(node)] = 1 + sum(_size(item, known) for item in items)
    return known[id(node)]


def _syntax_problem(error: MarkedYAMLError, text: str, file: str | None) -> Problem:
    mark = error.problem_mark or error.context_mark
    if error.problem == "but found another document":
        message = "a second YAML document starts here. Remove the ---, or give it its own file."
        return Problem(message, file=file, line=mark.line + 1)
    message = f"is not valid YAML: {error.problem or error.context}"
    if error.context and error.context_mark and error.context_mark.line != mark.line:
        message += f", {error.context} that starts on line {error.context_mark.line + 1}"
    line = "".join(text.split("\n")[mark.line : mark.line + 1])
    if "\t" in line:
        message += ". Indent with spaces, not tabs"
    elif line.startswith("```"):
        message += ". Remove the Markdown fence"
    elif "\N{NO-BREAK SPACE}" in text:
        first = text.count("\n", 0, text.index("\N{NO-BREAK SPACE}")) + 1
        message += f". Line {first} has a no-break space, which YAML does not take for a space"
    elif "escape" in message:
        message += ". Use single quotes, which keep a backslash"
    elif "{" in line or line.count(": ") > 1:
        message += ". A value that holds ': ' or braces, as ${VAR} does, may need quotes"
    return Problem(f"{message}.", file=file, line=mark.line + 1)


@dataclass(frozen=True)
class _YamlReader:
    document: Document
    yaml: YAML
    source: str
    at: KeyPath

    def read(self, node: Node, key: KeyPath) -> Any:
        if len(key) > MAX_DEPTH:
            raise self._refusal(node, f"is nested more than {MAX_DEPTH} deep.")
        place, source = (*self.at, *key), self.source
        role, value = role_of(place), self._plain(node, key)
        found = [*split_numbers(node, place, source)] if isinstance(node, SequenceNode) else []
        found += traps(node, place, role, source, has_comments=not self.at) if role else ()
        self.document.problems += (self._problem(node, message, key) for message in found)
        return as_typed(value, node, place, role, source) if role else value

    def _plain(self, node: Node, key: KeyPath) -> Any:
        if isinstance(node, MappingNode):
            # A stray key is reported as such, and not again as an unknown key.
            left_out = strays(node, self.source) if role_of((*self.at, *key)) else ()
            return {
                name: self._child(value, (*key, name), at=name_node)
                for name, (name_node, value) in self._entries(node, key).items()
                if name_node not in left_out
            }
        if isinstance(node, SequenceNode):
            return [self._child(item, (*key, i), at=item) for i, item in enumerate(node.value)]
        return self._scalar(node, key)

    def _child(self, node: Node, key: KeyPath, at: Node) -> Any:
        self.document.lines[key] = at.start_mark.line + 1
        if at is not node and (role := role_of((*self.at, *key))):
            for message in all_comment(at, node, role, self.source):
                self.document.problems.append(self._problem(at, message, key))
        return self.read(node, key)

    def _scalar(self, node: Node, key: KeyPath) -> Any:
        if isinstance(node, ScalarNode) and node.style:
            self.document.quoted.add(key)
        if node.tag not in _TYPED | _TEXT:
            raise self._refusal(node, f"has the YAML tag {node.tag}. Put the value in quotes.")
        if (
            node.tag in _TEXT
            or _PADDED.fullmatch(node.value)
            or len(node.value) > _MAX_NUMBER_LENGTH
        ):
            return self._text(node)
        try:
            return self.yaml.constructor.construct_object(node)
        except (ValueError, LookupError):
            kind = str(node.tag).removeprefix(_TAG)
            raise self._refusal(node, f"is not a valid {kind}. Put it in quotes.") from None

    def _text(self, node: Node) -> str:
        """Joins surrogate pairs: JSON escapes an emoji as two halves, and the parser keeps both."""
        try:
            return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._refusal(node, "has a \\u escape that is half of a character.") from None

    def _entries(self, node: MappingNode, key: KeyPath) -> dict[str, tuple[Node, Node]]:
        merged: dict[str, tuple[Node, Node]] = {}
        own: dict[str, tuple[Node, Node]] = {}
        for name, value in node.value:
            if not isinstance(name, ScalarNode):
                raise self._refusal(name, "has braces where a key belongs. Put them in quotes.")
            text = self._text(name)
            if name.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(source, MappingNode):
                        raise self._refusal(name, "can merge only mappings.")
                    merged = {**self._entries(source, key), **merged}
            elif text in own:
                first = own[text][0].start_mark.line + 1
                message = f"is given twice, here and on line {first}. Keep one."
                self.document.problems.append(self._problem(name, message, (*key, text)))
            else:
                own[text] = (name, value)
        return {**merged, **own}

    def _problem(self, node: Node, message: str, key: KeyPath = ()) -> Problem:
        return Problem(message, key, self.document.file, node.start_mark.line + 1)

    def _refusal(self, node: Node, message: str) -> SetupError:
        return SetupError(self._problem(node, message))
