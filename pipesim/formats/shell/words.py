"""From a word of a script to its text: quotes, variables, arrays, defaults and arithmetic."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from tree_sitter import Node

from pipesim.errors import InputError
from pipesim.formats.shell import unknown
from pipesim.formats.shell.arithmetic import calculate
from pipesim.formats.shell.conditions import Truth
from pipesim.formats.shell.unknown import Value

MAX_WORK = 3_000_000  # about one unit a character; a production script needs a tenth of it
MAX_ITEMS = 4096
STEP_WORK = 20
_BREAK = "\0"  # between the words of one expansion
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_SHIFTS = "#shifts"


def source_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def redirects_of(command: Node) -> list[Node]:
    found = command.parent.children_by_field_name("redirect") if command.parent else []
    return found + [inner for outer in found for inner in outer.children_by_field_name("redirect")]


class Words:
    """The variables of a script, and what its words expand to.

    With `wary`, an unset variable may have been set by the caller, so `${TP:-8}` is unknown.
    Otherwise it is 8. Either way a plain `$TP` is unknown.
    """

    def __init__(
        self, pinned: Mapping[str, str], wary: bool, output_of: Callable[[Node, Words], str]
    ) -> None:
        given = {int(name): value for name, value in pinned.items() if name.isdecimal()}
        numbers = range(1, max(given, default=0) + 1)
        self.variables: dict[str, Value] = {
            unknown.ARGUMENTS: tuple(given.get(n, unknown.unset(str(n))) for n in numbers)
        }
        self.pinned = {name: value for name, value in pinned.items() if not name.isdecimal()}
        self.tables: set[str] = set()  # the associative arrays
        self.wary = wary
        self.in_function = False
        self._output_of = output_of
        self._work = 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise InputError(
                "loops or grows past what pipesim follows; import its flags or its log"
            )

    def get(self, name: str) -> Value:
        arguments = self.variables[unknown.ARGUMENTS]
        may_be_more = self.wary and not self.in_function
        if name in ("@", "*"):
            return (*arguments, unknown.unset(unknown.ARGUMENTS)) if may_be_more else arguments
        if name == "#":
            return unknown.unset(unknown.ARGUMENTS) if may_be_more else str(len(arguments))
        if name.isdecimal() and name != "0" and len(name) < 5:
            if 0 < int(name) <= len(arguments):
                return arguments[int(name) - 1]
            shifts = len(self.variables.get(_SHIFTS, ()))
            return "" if self.in_function else unknown.unset(str(int(name) + shifts))
        if not re.fullmatch(r"\w+", name):
            return unknown.derived()
        return self.pinned.get(name, self.variables.get(name, unknown.unset(name)))

    def scalar(self, name: str) -> str:
        value = self.get(name)
        return value if isinstance(value, str) else "".join(value[:1])

    def assign(self, name: str, value: Value) -> None:
        self.spend(len(value))
        self.variables[name] = value

    def shift(self) -> None:
        self.assign(unknown.ARGUMENTS, self.variables[unknown.ARGUMENTS][1:])
        if not self.in_function:
            self.assign(_SHIFTS, (*self.variables.get(_SHIFTS, ()), ""))

    def is_empty(self, text: str) -> Truth:
        text = text if self.wary else unknown.if_unset_is_empty(text)
        return text == "" if unknown.is_known(text) else self._has_no_certain_word(text)

    @staticmethod
    def _has_no_certain_word(text: str) -> Truth:
        return not any(map(unknown.is_known, text.split())) and unknown.derived(text)

    def calculate(self, text: str) -> str:
        return calculate(text, self.scalar, self.assign)

    def split(self, nodes: Iterable[Node]) -> list[str]:
        """The words of a command line or of an array."""
        words: list[str] = []
        dangling_end = None
        for node in nodes:
            if node.type != "comment":
                text = self._expand(node, split=True)
                # The parser ends a word at the `$` of `[0]*$A`.
                if node.start_byte == dangling_end and (name := re.match(r"[A-Za-z_]\w*", text)):
                    text = words.pop()[:-1] + self.scalar(name[0]) + text[name.end() :]
                dangling_end = node.end_byte if source_of(node).endswith("$") else None
                parts = text.split(_BREAK)
                is_quoted = node.type in ("string", "raw_string") and "@" not in source_of(node)
                words += parts if is_quoted else filter(None, parts)
        return words

    def of_command(self, node: Node) -> list[str]:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        parts += [child for child in node.children if child.type == "ERROR"]
        for redirect in redirects_of(node):  # the parser takes words after `2>&1` for its own
            parts += redirect.children_by_field_name("destination")[1:]
        return self.split(parts)

    def text(self, node: Node | None) -> str:
        """The word in one piece, as on the right of an assignment."""
        return "" if node is None else self._expand(node, split=False).replace(_BREAK, " ")

    def pattern(self, node: Node) -> str:
        """The word as a glob, in which quoted parts match only themselves."""
        if node.type == "concatenation":
            return "".join(map(self.pattern, node.children))
        text = self.text(node)
        return glob.escape(text) if node.type in ("string", "raw_string") else text

    def interpolated(self, node: Node, margin: int = 0, closing: int = 0) -> str:
        """The node's own text, less its brackets or quotes, with the expansions in it made."""
        data, start = node.text or b"", node.start_byte
        pieces, position = [], margin
        for inner in _outermost_expansions(node):
            literal = data[position : inner.start_byte - start].decode(errors="replace")
            text = source_of(inner)  # the parser counts a space before it as part of it
            gap = text[: len(text) - len(text.lstrip())]
            pieces += [_unescaped_in_quotes(literal + gap), self._expand(inner, split=False)]
            position = inner.end_byte - start
        rest = data[position : len(data) - closing].decode(errors="replace")
        return "".join(pieces) + _unescaped_in_quotes(rest)

    def _expand(self, node: Node, split: bool) -> str:
        if node.type in _EXPANSIONS:
            text = self._substitute(node)
            text = re.sub(r"\s+", _BREAK, text) if split else text
        elif node.type == "string":
            text = self.interpolated(node, source_of(node).find('"') + 1, 1)
        elif node.type in ("raw_string", "ansi_c_string"):
            text = source_of(node).partition("'")[2][:-1]
        elif node.type in ("concatenation", "command_name"):
            text = "".join(self._expand(child, split) for child in node.children)
        elif node.type == "brace_expression":
            text = _BREAK.join(sequence(re.findall(r"-?\d+", source_of(node))))
        elif node.type == "ERROR":
            text = unknown.derived()
        else:
            text = re.sub(r"\\(.)", r"\1", self.interpolated(node)) if node.children else ""
            text = text or re.sub(r"\\(.)", r"\1", source_of(node).replace("\\\n", ""))
        self.spend(STEP_WORK + len(text))
        return text

    def _substitute(self, node: Node) -> str:
        if node.type == "command_substitution" and re.match(r"\$\(\(.*\)\)$", source_of(node)):
            # Inside `${A:-...}` the parser takes arithmetic for a subshell.
            return self.calculate(self.interpolated(node, 3, 2))
        if node.type == "command_substitution":
            outer, self.variables = self.variables, dict(self.variables)  # it runs in a subshell
            self.spend(len(outer))
            printed, self.variables = self._output_of(node, self), outer
            return printed
        if node.type == "arithmetic_expansion":
            opening = (node.children[0].end_byte - node.start_byte) if node.children else 0
            brackets = 1 if source_of(node).endswith("]") else 2
            return self.calculate(self.interpolated(node, opening, brackets))
        parts = node.children[1:] if node.type == "simple_expansion" else node.children[1:-1]
        if not parts or node.has_error:
            return unknown.derived()
        if len(parts) == 2 and not parts[0].is_named:
            return self._prefixed(parts[0].type, self._parameter(parts[1]))
        value = self._parameter(parts[0])
        joint = self.variables.get("IFS", "")[:1] if source_of(parts[0]).endswith("[*]") else ""
        text = value if isinstance(value, str) else (str(joint).strip() or _BREAK).join(value)
        return self._operate(source_of(parts[0]), text, parts[1:]) if parts[1:] else text

    def _parameter(self, node: Node) -> Value:
        name, index = node.child_by_field_name("name"), node.child_by_field_name("index")
        if name is None or index is None:
            return self.get(text) if (text := source_of(node)) in "@*" else self.scalar(text)
        if source_of(name) in self.tables:
            key = self.text(index)
            return self.variables.get(f"{source_of(name)}[{key}]", unknown.derived(key))
        value = self.get(source_of(name))
        if source_of(index) in "@*" or (isinstance(value, str) and not unknown.is_known(value)):
            return value
        items = (value,) if isinstance(value, str) else value
        position = self.calculate(self.text(index))
        if not all(map(unknown.is_known, (position, *items))):  # doubtful items shift the rest
            return unknown.derived(position, *items)
        return items[int(position)] if -len(items) <= int(position) < len(items) else ""

    def _prefixed(self, sign: str, value: Value) -> str:
        if not unknown.is_known(whole := "".join(value)):
            return unknown.derived(whole)
        if sign == "#":
            return str(len(value))
        return self.scalar(value) if isinstance(value, str) else unknown.derived()

    def _operate(self, name: str, value: str, parts: list[Node]) -> str:
        sign = parts[0].type
        if sign.lstrip(":") not in ("-", "=", "+", "?"):
            operands = [self.text(part) for part in parts[1:] if part.is_named]
            return _edited(value, sign, operands)
        if sign.endswith("?"):
            return value
        lacking = self.is_empty(value) if sign[0] == ":" or not unknown.is_known(value) else False
        other = "".join(self.text(part) for part in parts[1:])
        if_lacking, otherwise = ("", other) if sign.endswith("+") else (other, value)
        if isinstance(lacking, str):
            chosen = str(unknown.either(if_lacking, otherwise, lacking))
        else:
            chosen = if_lacking if lacking else otherwise
        if sign.endswith("="):
            self.assign(name, chosen)
        return chosen


def sequence(bounds: list[str]) -> list[str]:
    """The numbers of `seq` or of `{1..4}`, given as the last, as first and last, or with a step."""
    if not 1 <= len(bounds) <= 3 or not all(re.fullmatch(r"-?\d{1,9}", n) for n in bounds):
        return [unknown.derived(*bounds)]
    *before, last = map(int, bounds)
    first, step = (*before, 1, 1)[:2]
    numbers = range(first, last + (1 if step > 0 else -1), step or 1)
    return list(map(str, numbers)) if len(numbers) <= MAX_ITEMS else [unknown.derived()]


def _edited(value: str, sign: str, operands: list[str]) -> str:
    """`${x,,}`, `${x%.*}`, `${x/a/b}` and their relatives."""
    pattern = "".join(operands[:1])
    if unknown.is_known("".join((value, *operands))) and len(value + pattern) < 300:
        if sign in (",,", "^^"):
            return value.lower() if sign == ",," else value.upper()
        if sign in ("/", "//") and not re.search(r"[*?\[]", pattern):
            return value.replace(pattern, "".join(operands[1:]), 1 if sign == "/" else -1)
        if sign in ("#", "##", "%", "%%"):
            cuts = [(value[:n], value[n:]) for n in range(len(value) + 1)]
            cuts = cuts if sign[0] == "#" else [cut[::-1] for cut in reversed(cuts)]
            kept = [rest for gone, rest in cuts if fnmatch.fnmatchcase(gone, pattern)] or [value]
            return kept[0 if len(sign) == 1 else -1]
    return unknown.derived(value, *operands)


def _outermost_expansions(node: Node) -> Iterator[Node]:
    for child in node.children:
        if child.type in _EXPANSIONS:
            yield child
        else:
            yield from _outermost_expansions(child)


def _unescaped_in_quotes(text: str) -> str:
    return re.sub(r'\\(?:\n|([$`"\\]))', lambda match: match[1] or "", text)
