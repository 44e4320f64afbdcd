"""YAML text to plain values and back, with the line of each key and without surprises."""

import re
from itertools import accumulate
from typing import Any

import yaml

from srforge.config.source import KeyPath, Problems, Source

MAX_BYTES = 256 * 1024
MAX_DEPTH = 40
MAX_VALUES = 20_000
PARSED_CHARACTERS_PER_VALUE = 5

TOO_DEEP = f"The config is nested more than {MAX_DEPTH} levels deep, which is the limit."
TOO_MANY = (
    f"The config holds more than {MAX_VALUES:,} values once aliases and interpolations are "
    "expanded, which is the limit. Keep long lists in a file that a _target reads."
)

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_EXPONENT = "[eE][-+]?[0-9]+"
# YAML 1.1 would read no, 010 and 1:30 as false, 8 and 90, and 1e-4 as text.
_SCALARS = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?(?:0|[1-9][0-9]*(?:_[0-9]+)*)",
    "float": rf"[-+]?(?:(?:{_DIGITS}\.[0-9]*|\.[0-9]+)(?:{_EXPONENT})?|{_DIGITS}{_EXPONENT}"
    r"|\.(?:inf|Inf|INF))|\.(?:nan|NaN|NAN)",
    "merge": "<<",
}
_RESOLVERS: dict[Any, Any] = {
    None: [(_TAG + tag, re.compile(rf"(?:{form})\Z")) for tag, form in _SCALARS.items()]
}

_REMEDIES = {
    "character '\\t'": "Indent and separate with spaces: YAML does not allow tabs there.",
    "but got '{'": "Inside {...} or [...], put quotes around an interpolation: '${a.b}'.",
    "character '`'": "Remove the ``` lines that came along from a Markdown page.",
    "escape": "Inside double quotes a backslash is special. Use single quotes or forward slashes.",
    "mapping values": "Check the indentation, and quote any value that contains ': '.",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = _RESOLVERS
    depth = 0
    values = 0

    def scan_plain(self) -> Any:
        token: Any = super().scan_plain()
        if re.search(r"(^|:|^-)\xa0", token.value):
            problem = "there is a no-break space, as web pages have. Type a plain one instead"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        return token

    def scan_flow_scalar(self, style: Any) -> Any:
        try:
            return super().scan_flow_scalar(style)
        except (ValueError, OverflowError) as error:  # PyYAML hands any \U number to chr().
            problem = "found an escape that names no character"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark()) from error

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.values += index is not None  # A key has no index, and is not counted.
        if self.depth > MAX_DEPTH + 1 or self.values > MAX_VALUES:
            problem = TOO_MANY if self.values > MAX_VALUES else TOO_DEEP
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Dumper(yaml.SafeDumper):
    # Text is quoted if either this reader or a YAML 1.1 one would take it for something else.
    yaml_implicit_resolvers = {**yaml.SafeDumper.yaml_implicit_resolvers, **_RESOLVERS}  # noqa: RUF012

    def ignore_aliases(self, data: Any) -> bool:
        return True


def to_yaml(values: Any) -> str:
    """Text that `parse` reads back as the same values."""
    return yaml.dump(
        values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None
    )


def parse(text: str | bytes, source: Source, problems: Problems) -> Any:
    """The values of a YAML document. Lines go to `source`, and repeated keys to `problems`."""
    try:
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise source.error((), _explain(error), _line(error.problem_mark)) from error
    except yaml.reader.ReaderError as error:
        before: Any = text[: error.position]
        line = 1 + before.count(b"\n" if isinstance(text, bytes) else "\n")
        message = f"This is not plain UTF-8 text ({error.reason}). Save it as UTF-8."
        raise source.error((), message, line) from error
    return None if root is None else _Converter(source, problems).value(root, (), 0)


def _line(mark: Any) -> int:
    return int(mark.line) + 1


def _explain(error: yaml.MarkedYAMLError) -> str:
    problem = str(error.problem)
    if problem in (TOO_DEEP, TOO_MANY):
        return problem
    context = f"{error.context}, " if error.context else ""
    if error.context and error.context_mark:
        context = f"{error.context} from line {_line(error.context_mark)}, "
    remedy = next((f"\n{text}" for sign, text in _REMEDIES.items() if sign in problem), "")
    return f"This is not valid YAML: {context}{problem}.{remedy}"


class _Converter:
    """Turns composed nodes into values, copying what aliases share."""

    def __init__(self, source: Source, problems: Problems) -> None:
        self.source, self.problems = source, problems
        self.constructor = yaml.constructor.SafeConstructor()
        self.values = 0
        self.first_seen: dict[yaml.Node, KeyPath] = {}

    def value(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            message = TOO_DEEP if depth > MAX_DEPTH else TOO_MANY
            raise self.source.error(path[:1], message, _line(node.start_mark))
        if (first := self.first_seen.setdefault(node, path))[:1] != path[:1]:
            self.source.aliased.update(map(str, first[:1]))
        if isinstance(node, yaml.MappingNode) and node.tag == _TAG + "map":
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode) and node.tag == _TAG + "seq":
            for index, item in enumerate(node.value):
                self.source.record((*path, index), _line(item.start_mark))
            return [self.value(item, (*path, i), depth + 1) for i, item in enumerate(node.value)]
        return self._scalar(node, path)

    def _scalar(self, node: yaml.Node, path: KeyPath) -> Any:
        kind = node.tag.removeprefix(_TAG)
        line = _line(node.start_mark)
        if not isinstance(node, yaml.ScalarNode) or kind not in (*_SCALARS, "str"):
            raise self.source.error(
                path, f"The tag {node.tag} is not supported. Name objects with _target.", line
            )
        if "${" in node.value:
            self._count_interpolations(node.value, path, line)
        try:
            return node.value if kind == "merge" else self.constructor.construct_object(node)
        except (ValueError, LookupError) as error:
            raise self.source.error(path, f"{node.value[:40]!r} is no {kind}.", line) from error

    def _count_interpolations(self, text: str, path: KeyPath, line: int) -> None:
        """OmegaConf parses all such text as soon as it is given it, and slowly."""
        self.values += len(text) // PARSED_CHARACTERS_PER_VALUE
        depths = accumulate(1 if mark in "{[" else -1 for mark in re.findall(r"[][{}]", text))
        if self.values > MAX_VALUES or max(depths) > MAX_DEPTH:
            raise self.source.error(path, TOO_MANY if self.values > MAX_VALUES else TOO_DEEP, line)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        for key_node, item in node.value:
            if key_node.tag == _TAG + "merge":
                parts = item.value if isinstance(item, yaml.SequenceNode) else [item]
                for part in reversed(parts):
                    if not isinstance(part, yaml.MappingNode):
                        message = "<< takes a mapping or a list of mappings."
                        raise self.source.error(path, message, _line(key_node.start_mark))
                    merged |= self.value(part, path, depth + 1)
        first_lines: dict[Any, int] = {}
        for key_node, item in node.value:
            line = _line(key_node.start_mark)
            key = self._scalar(key_node, path) if isinstance(key_node, yaml.ScalarNode) else None
            if key is None:
                raise self.source.error(path, "A key must be a name or a number.", line)
            if key in first_lines:
                message = f"{key!r} is given twice, first on line {first_lines[key]}. Keep one."
                self.problems.add(self.source.error((*path, key), message, line))
            first_lines.setdefault(key, line)
            if key_node.tag != _TAG + "merge":
                self.source.record((*path, key), line)
                merged[key] = self.value(item, (*path, key), depth + 1)
        return merged
