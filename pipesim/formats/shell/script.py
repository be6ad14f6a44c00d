"""The commands of a script: the few that pipesim follows, and the rest, which it only records."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from pipesim.errors import InputError
from pipesim.files import read_text
from pipesim.formats.shell import unknown
from pipesim.formats.shell.conditions import Condition, Truth
from pipesim.formats.shell.flow import MAY_HAVE_LEFT, Flow, Jump
from pipesim.formats.shell.words import Words, sequence, source_of

MAX_SCRIPT_BYTES = 128 * 1024
_SHELLS = ("bash", "sh", "zsh")
_PARSE_WORK = 10  # for each byte, and for each read
_READ_BYTES = 32
_MAX_READS = 50_000
_MAX_PIPES = 1000


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    line: int


class Script:
    """After `follow`, `commands` has those that `is_wanted` accepts, in order.

    `pinned` variables, and arguments by number, keep their values whatever the script assigns.
    """

    def __init__(
        self,
        path: Path,
        pinned: Mapping[str, str],
        is_wanted: Callable[[list[str]], bool],
        wary: bool = False,
    ) -> None:
        self.commands: list[Command] = []
        self.strays: list[Command] = []  # lines that start with a flag, for want of a backslash
        self.unread: list[str] = []  # the files that it sources and that are not here
        self._path = path
        self._is_wanted = is_wanted
        self._parser = Parser(Language(tree_sitter_bash.language()))
        self._words = Words(pinned, wary, self._output_of)
        self._flow = Flow(self._words, self._run_command)

    def follow(self, text: str, environment: Mapping[str, str]) -> Script:
        path = os.path.abspath(self._path)
        self._words.variables |= {"0": path, "BASH_SOURCE": path, **environment}
        try:
            with suppress(Jump):
                self._run_text(unknown.without_reserved(text))
        except RecursionError:
            raise InputError("nests deeper than pipesim follows; import its flags or log") from None
        return self

    def held_options(self) -> list[str]:
        """The words of every variable that holds options, for a file that only defines them."""
        held = (v.split() if isinstance(v, str) else v for v in self._words.variables.values())
        return [word for words in held if any(w.startswith("--") for w in words) for word in words]

    def _run_text(self, text: str) -> Truth:
        data = re.sub(r"\\[ \t]+\n", "\\\\\n", text.replace("\N{NO-BREAK SPACE}", " ")).encode()
        if len(data) > MAX_SCRIPT_BYTES:
            raise InputError(
                f"is a script past the limit of {MAX_SCRIPT_BYTES:,} bytes; shorten it"
            )
        self._words.spend(_PARSE_WORK * len(data))
        self._try_parsing(data)
        return self._flow.run(self._parser.parse(data).root_node)

    def _try_parsing(self, data: bytes) -> None:
        """On some unbalanced text the parser rereads for minutes, so it first gets a ration."""
        reads = 0

        def read(offset: int, _: object) -> bytes:
            nonlocal reads
            reads += 1
            return data[offset : offset + _READ_BYTES] if reads <= _MAX_READS else b""

        if data.count(b"|") > _MAX_PIPES:  # a pipeline costs the parser the square of its length
            raise InputError(
                f"has more than the {_MAX_PIPES} pipes that pipesim follows; shorten it"
            )
        self._parser.parse(read)
        self._words.spend(_PARSE_WORK * reads)
        if reads > _MAX_READS:
            raise InputError("is more tangled than pipesim follows; check its quotes and brackets")

    def _command_words(self, node: Node) -> list[str]:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        parts += [child for child in node.children if child.type == "ERROR"]
        if node.parent:  # the parser takes the words after `2>&1` for more destinations
            for redirect in node.parent.children_by_field_name("redirect"):
                parts += redirect.children_by_field_name("destination")[1:]
        return self._words.split(parts)

    def _run_command(self, node: Node) -> Truth:
        words = self._command_words(node)
        name, arguments = (words or [":"])[0], words[1:]
        if name in self._flow.functions:
            return self._call(self._flow.functions[name], arguments)
        if (truth := self._builtin(name, arguments)) is not None:
            return truth
        for position, word in enumerate(words[:-2]):
            if os.path.basename(word) in _SHELLS and re.fullmatch(r"-\w*c", words[position + 1]):
                return self._nested(words[:position], words[position + 2], node)
        # A wrapper may be given all the flags as one quoted word.
        words = [part for word in words for part in (word.split() if " --" in word else [word])]
        command = Command(tuple(words), node.start_point.row + 1)
        if name.startswith("--"):
            self.strays.append(command)
        elif self._is_wanted(words):
            self.commands.append(command)
        return unknown.output_of(name)

    def _builtin(self, name: str, arguments: list[str]) -> Truth | None:
        """None for a command that is not one of the shell's own."""
        if name in ("exit", "return", "break", "continue"):
            # An exit before any launch is a usage check, failing on what the caller would supply.
            if name != "exit" or self.commands or self._flow.doubts:
                raise Jump(name)
        elif name == "eval":
            return self._run_inner(" ".join(arguments))
        elif name in ("source", ".") and arguments:
            self._source(arguments[0])
        elif name == "shift":
            for _ in sequence(arguments or ["1"]):
                self._words.shift()
        elif name == "let":
            for expression in arguments:
                self._words.calculate(expression)
        elif name in ("read", "mapfile", "readarray", "getopts") or [name, *arguments[:1]] == [
            "printf",
            "-v",
        ]:
            for variable in filter(str.isidentifier, arguments):
                self._words.assign(variable, unknown.output_of(name))
            return (name != "getopts" or bool(self._words.get("@"))) and unknown.output_of(name)
        elif name == "test":
            return Condition(arguments, self._words.is_empty, globs=False).truth()
        elif name not in ("true", "false", ":", "echo", "printf", "set", "cd"):
            return None
        return name != "false"

    def _call(self, body: Node, arguments: list[str]) -> Truth:
        words = self._words
        outer = (words.variables[unknown.ARGUMENTS], words.in_function)
        words.variables[unknown.ARGUMENTS], words.in_function = tuple(arguments), True
        self._flow.shadowed.append({})
        try:
            return self._flow.run(body)
        except Jump as jump:
            if jump.word != "return":
                raise
            return unknown.derived()
        finally:
            words.variables[unknown.ARGUMENTS], words.in_function = outer
            words.variables.pop(MAY_HAVE_LEFT, None)
            words.variables |= self._flow.shadowed.pop()

    def _nested(self, launcher: list[str], text: str, node: Node) -> Truth:
        """`srun ... bash -c TEXT`: the commands of TEXT, each behind the words of `srun`."""
        known = len(self.commands)
        self._flow.isolated(lambda: self._run_inner(text))
        line = node.start_point.row + 1
        self.commands[known:] = [
            Command((*launcher, *c.words), line) for c in self.commands[known:]
        ]
        return unknown.derived()

    def _run_inner(self, text: str) -> Truth:
        try:
            return self._run_text(text)
        except InputError as error:
            error.line = None  # it would count the lines of `text`
            raise

    def _source(self, name: str) -> None:
        path = self._path.parent / name
        if not unknown.is_known(name) or not os.path.isfile(path):
            self.unread.append(os.path.basename(unknown.plain(name)) or "a file")
            return
        try:
            self._run_text(unknown.without_reserved(read_text(path, MAX_SCRIPT_BYTES)))
        except InputError as error:
            raise InputError.of(error, file=path) from None
        except Jump as jump:
            if jump.word != "return":
                raise
        self._words.variables.pop(MAY_HAVE_LEFT, None)

    def _output_of(self, substitution: Node) -> str:
        """What `$(...)` prints, for the commands that scripts calculate with."""
        inner = substitution.named_children
        steps = inner[0].named_children if inner and inner[0].type == "pipeline" else inner
        if not steps or len(inner) > 1 or any(step.type != "command" for step in steps):
            return unknown.output_of(source_of(substitution).strip("$(` \n").partition(" ")[0])
        name, *arguments = self._command_words(steps[0]) or [""]
        text, filters = " ".join(arguments), [source_of(step).strip() for step in steps[1:]]
        if (name, filters) in (("expr", []), ("echo", ["bc"])):
            return self._words.calculate(text)
        if name == "echo" and not filters and not re.match(r"-\w", text):
            return text
        if name == "seq" and not filters:
            return " ".join(sequence(arguments))
        if name == "dirname" and not filters and unknown.is_known(text):
            return os.path.dirname(text) or "."
        return unknown.output_of(name)
