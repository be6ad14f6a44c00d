"""YAML to plain values and back, with line numbers and a bound on what aliases may expand to."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from pipesim.errors import InputError
from pipesim.files import read_text

MAX_YAML_BYTES = 64 * 1024
MAX_VALUES = 50_000
MAX_DEPTH = 20
# Web pages turn indentation, and the space after a colon or a dash, into no-break spaces.
_PASTED_SPACES = re.compile(r"(?:^|(?<=[:,-]))\xa0[ \xa0]*|^ +\xa0[ \xa0]*", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
_TEXT_KEYS = ("name", "label")  # so that 1.10 and 007 stay as they were typed
_TYPED_TAGS = {_TAG + name for name in ("int", "float", "bool", "null")}


@dataclass
class YamlDocument:
    value: Any = None
    lines: dict[str, int] = field(default_factory=dict)  # by dotted key, in lower case

    def line_of(self, key: str | None) -> int | None:
        """The line of the key, or of the nearest section around it that the text has."""
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return self.lines.get(key or "")


def read_yaml(path: Path) -> YamlDocument:
    try:
        return parse_yaml(read_text(path, MAX_YAML_BYTES))
    except InputError as error:
        raise InputError.of(error, file=path) from None


def parse_yaml(text: str, key: str = "") -> YamlDocument:
    """`key` is the one whose value the text is, if it is not a whole file."""
    yaml = YAML(typ="safe", pure=True)
    try:
        # The scanner's time grows with the square of the open brackets, so count them first.
        depths = accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", text))
        if max(depths, default=0) > 2 * MAX_DEPTH:
            raise RecursionError
        with warnings.catch_warnings(action="ignore"):  # such as for an anchor defined twice
            root = yaml.compose(_PASTED_SPACES.sub(lambda run: " " * len(run[0]), text))
    except RecursionError:
        raise InputError(f"nested more than {MAX_DEPTH} levels deep; flatten it") from None
    except (YAMLError, AssertionError, ValueError) as error:
        raise _syntax_error(error) from None
    converter, path = _Converter(yaml), (key.rpartition(".")[2],) if key else ()
    return YamlDocument(None if root is None else converter.convert(root, path), converter.lines)


def _syntax_error(error: Exception) -> InputError:
    mark = getattr(error, "problem_mark", None)
    cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
    fix = "indent with spaces" if "'\\t'" in cause else "check the indentation, colons and brackets"
    return InputError(f"not valid YAML ({cause}); {fix}", line=mark and mark.line + 1)


class _Converter:
    def __init__(self, yaml: YAML) -> None:
        self.lines: dict[str, int] = {}
        self._yaml = yaml
        self._remaining = MAX_VALUES

    def convert(self, node: Node, path: tuple[str, ...]) -> Any:
        self._remaining -= 1
        if self._remaining < 0 or len(path) > MAX_DEPTH:
            raise InputError(
                f"expands past the limit of {MAX_VALUES:,} values and {MAX_DEPTH} levels; "
                "write the values out, without aliases inside aliases",
                key=path[0] if path else None,
                line=node.start_mark.line + 1,
            )
        if isinstance(node, ScalarNode):
            is_text = path and path[-1].lower() in _TEXT_KEYS and node.tag != _TAG + "null"
            return node.value if is_text else self._scalar(node)
        if isinstance(node, MappingNode):
            return dict(self._items(node, path))
        for number, item in enumerate(node.value):
            self.lines[".".join((*path, str(number))).lower()] = item.start_mark.line + 1
        return [self.convert(item, (*path, str(n))) for n, item in enumerate(node.value)]

    def _scalar(self, node: ScalarNode) -> Any:
        if node.tag in _TYPED_TAGS:
            try:
                return self._yaml.constructor.construct_object(node)
            except (ValueError, LookupError, YAMLError):
                pass  # as text, it is refused by whatever expects a number, with the key's name
        return node.value

    def _items(self, node: MappingNode, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        seen: dict[str, int] = {}
        for key_node, value in sorted(node.value, key=lambda item: item[0].tag != _TAG + "merge"):
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, ScalarNode):
                raise InputError("a key must be a plain name; remove the brackets", line=line)
            key = key_node.value
            dotted = ".".join((*path, key))
            if key_node.tag == _TAG + "merge":
                yield from self._merged(self.convert(value, (*path, key)), dotted, line)
                continue
            if key in seen:
                problem = f"appears twice, first on line {seen[key]}; keep one"
                raise InputError(problem, key=dotted, line=line)
            seen[key] = self.lines[dotted.lower()] = line
            yield key, self.convert(value, (*path, key))

    @staticmethod
    def _merged(sources: Any, key: str, line: int) -> Iterator[tuple[str, Any]]:
        for source in reversed(sources if isinstance(sources, list) else [sources]):
            if not isinstance(source, dict):
                raise InputError("can merge only mappings; point it at one", key=key, line=line)
            yield from source.items()


def dump_yaml(value: Any) -> str:
    """Mappings as blocks in the order given, and lists of plain values on one line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = 100
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.indent(mapping=2, sequence=4, offset=2)

    class Representer(yaml.Representer):  # type: ignore[name-defined,misc]
        def ignore_aliases(self, data: Any) -> bool:
            return True

        def represent_list(self, items: Any) -> Any:
            flat = not any(isinstance(item, dict | list | tuple) for item in items)
            return self.represent_sequence(_TAG + "seq", items, flow_style=flat)

    Representer.add_representer(list, Representer.represent_list)
    Representer.add_representer(tuple, Representer.represent_list)
    yaml.Representer = Representer
    stream = io.StringIO()
    yaml.dump(value, stream)
    return stream.getvalue()
