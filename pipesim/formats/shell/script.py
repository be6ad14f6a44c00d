"""The commands of a script: the few that pipesim follows, and the rest, which it only records."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from tree_sitter import Node

from pipesim.errors import InputError
from pipesim.files import read_text
from pipesim.formats.shell import unknown
from pipesim.formats.shell.conditions import Condition, Truth
from pipesim.formats.shell.flow import MAY_HAVE_LEFT, Flow, Jump
from pipesim.formats.shell.launcher import slurm_environment
from pipesim.formats.shell.output import FOLDER, folder_after, output_of
from pipesim.formats.shell.places import Places
from pipesim.formats.shell.syntax import MAX_SCRIPT_BYTES, parse
from pipesim.formats.shell.variables import EXPORTS_ALL, attribute
from pipesim.formats.shell.words import Words, redirects_of, sequence, source_of

_SHELLS = ("bash", "sh", "zsh")
_STARTERS = {*_SHELLS, "sbatch", "srun", "mpirun", "qsub", "exec", "nohup", "time", "env"}
_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_READERS = ("read", "mapfile", "readarray", "getopts")
_BUILTINS = {*_READERS, "exit", "return", "break", "continue", "eval", "source", ".", "shift"}
_BUILTINS |= {"let", "cd", "set", "test", "true", "false", ":", "echo", "printf"}
_ASSIGNMENT = re.compile(r"\w+=")
_ONE_STRING = re.compile(r"-v [^%\\]*%s[^%\\]*")
_WRITTEN = "#file "  # and its name: the variable that holds what the script wrote there


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    environment: Mapping[str, str] = field(default_factory=dict)
    written: Mapping[str, str] = field(default_factory=dict)
    folder: str = ""
    line: int = 0  # of a stray


class Script:
    """After `follow`, `commands` has those that `is_wanted` accepts, in order.

    `pinned` variables, and arguments by number, keep their values whatever the script assigns.
    """

    def __init__(
        self,
        path: Path,
        pinned: Mapping[str, str],
        is_wanted: Callable[[Sequence[str]], bool],
        wary: bool = False,
    ) -> None:
        self.commands: list[Command] = []
        self.strays: list[Command] = []  # lines that start with a flag, for want of a backslash
        self.unread: list[str] = []  # the files that it sources and that are not here
        self.places = Places(path)
        self._is_wanted = is_wanted
        self._words = Words(pinned, wary, output_of)
        self._flow = Flow(self._words, self._run_command)

    def follow(self, text: str) -> Script:
        path, environment = str(self.places.running[0]), slurm_environment(text)
        exported = {attribute("x", name): "1" for name in environment}
        self._words.variables |= {"0": path, "BASH_SOURCE": path, **environment, **exported}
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

    def command(self, words: Sequence[str]) -> Command:
        """These words, as if the script ran them now."""
        variables = self._words.variables
        written = {n: str(text) for n, text in variables.items() if n.startswith(_WRITTEN)}
        environment = self._flow.variables.exported() | self._words.pinned
        return Command(tuple(words), environment, written, self._folder)

    def text_of(self, name: str, command: Command) -> str | None:
        """A file that the command names, as the script wrote it or as it lies beside the script."""
        if _WRITTEN + name in command.written:
            return command.written[_WRITTEN + name]
        path = self.places.find(name, command.folder)
        return unknown.without_reserved(read_text(path)) if path else None

    def _run_text(self, text: str) -> Truth:
        return self._flow.run(parse(text, self._words.spend))

    def _run_command(self, node: Node) -> Truth:
        words = self._words.of_command(node)
        name, arguments = (words or [":"])[0], words[1:]
        given = self._own_environment(node, words)
        fed = self._redirect(node, is_cat=words == ["cat"])
        if name in self._flow.functions:
            return self._with(given, lambda: self._call(self._flow.functions[name], arguments))
        if name in _BUILTINS:
            return self._with(given, lambda: self._builtin(name, arguments, fed))
        self._flow.isolated(lambda: self._with(given, lambda: self._start(words, fed)))
        if name.startswith("--"):
            self.strays.append(Command(_spread(words), line=node.start_point.row + 1))
        return unknown.output_of(name)

    def _own_environment(self, node: Node, words: list[str]) -> dict[str, str]:
        """`A=1 program`, and `env A=1 program`."""
        given = {
            source_of(child).partition("=")[0]: self._words.text(child.child_by_field_name("value"))
            for child in node.children
            if child.type == "variable_assignment"
        }
        listed = takewhile(_ASSIGNMENT.match, words[1:] if words[:1] == ["env"] else [])
        return given | {name: value for name, _, value in (w.partition("=") for w in listed)}

    def _with(self, environment: Mapping[str, str], run: Callable[[], Truth]) -> Truth:
        given = {attribute("x", name): "1" for name in environment} | dict(environment)
        before = {name: self._words.variables.get(name) for name in given}
        self._words.variables |= given
        try:
            return run()
        finally:
            for name, value in before.items():
                self._words.variables.pop(name, None)
                self._words.variables |= {} if value is None else {name: value}

    def _redirect(self, node: Node, is_cat: bool) -> str | None:
        """Record the file that the command writes. Returns its here-document or here-string."""
        fed, redirects = None, redirects_of(node)
        for start, *_, body, _ in (r.named_children for r in redirects if _has_document(r)):
            is_literal = not re.fullmatch(r"[\w-]+", source_of(start))
            fed = source_of(body) if is_literal else self._words.interpolated(body)
        for redirect in (*node.children_by_field_name("redirect"), *redirects):
            if redirect.type == "herestring_redirect":
                fed = self._words.text(redirect.named_children[-1])
            target = redirect.child_by_field_name("destination")
            if target and redirect.children[0].type in (">", ">>"):
                is_whole = is_cat and fed is not None and redirect.children[0].type == ">"
                text = str(fed) if is_whole else unknown.derived()
                self._words.assign(_WRITTEN + self._words.text(target), text)
        return fed

    def _start(self, words: list[str], fed: str | None) -> Truth:
        """A program. The commands of a shell or a script stand behind the words before it."""
        launched = len(self.commands)
        position = self._follow_shell(words, fed)
        for number in range(launched, len(self.commands)):
            inner = self.commands[number]
            self.commands[number] = replace(inner, words=(*words[: position or 0], *inner.words))
        is_launch = not words[0].startswith("--") and self._is_wanted(_spread(words))
        if is_launch and launched == len(self.commands):
            self.commands.append(self.command(_spread(words)))
        return True

    def _follow_shell(self, words: list[str], fed: str | None) -> int | None:
        """Returns where the shell or script stands among the words."""
        names = [os.path.basename(word) for word in words]
        for position, (word, name) in enumerate(zip(words, names, strict=True)):
            following = words[position + 1 :]
            if name in _SHELLS and following[1:] and re.fullmatch(r"-\w*c", following[0]):
                self._run_inner(following[1])
                return position
            is_started = not position or not _STARTERS.isdisjoint(names[:position])
            follows_shell = position > 0 and names[position - 1] in _SHELLS
            is_script = follows_shell or name.endswith(_SCRIPT_SUFFIXES)
            if is_started and is_script and not word.startswith("-"):
                self._run_script(word, following, is_batch="sbatch" in names[:position])
                return position
        if fed is not None and names[0] in (*_SHELLS, "sbatch"):
            self._with(slurm_environment(fed), lambda: self._run_inner(fed))
        return None

    def _run_script(self, name: str, arguments: list[str], is_batch: bool) -> None:
        """In a shell of its own, which knows only what was exported."""
        words, text = self._words, self._words.variables.get(_WRITTEN + name)
        path = self.places.running[-1] if text else self.places.find(name, self._folder)
        if path is None or (not text and path in self.places.running):
            return
        exported = self._flow.variables.exported()
        kept = {n: v for n, v in words.variables.items() if n.startswith((_WRITTEN, FOLDER))}
        words.variables = kept | {"0": str(path), unknown.ARGUMENTS: tuple(arguments)}
        outer, words.in_function, self._flow.functions = words.in_function, True, {}
        try:
            text = str(text or read_text(path, MAX_SCRIPT_BYTES))
            exported |= slurm_environment(text) if is_batch else {}
            self._with(exported, lambda: self._run_file(path, text))
        except InputError:  # a helper that pipesim cannot follow seldom holds the launch
            pass
        finally:
            words.in_function = outer

    def _builtin(self, name: str, arguments: list[str], fed: str | None) -> Truth:
        if name in ("exit", "return", "break", "continue"):
            # An exit before any launch is a usage check, failing on what the caller would supply.
            if name != "exit" or self.commands or self._flow.doubts:
                raise Jump(name)
        elif name == "eval":
            return self._run_inner(" ".join(arguments))
        elif name in ("source", ".") and arguments:
            self._source(arguments[0], arguments[1:])
        elif name == "shift":
            for _ in sequence(arguments or ["1"]):
                self._words.shift()
        elif name == "let":
            for expression in arguments:
                self._words.calculate(expression)
        elif name == "cd":
            self._words.assign(FOLDER, folder_after(arguments, self._words))
        elif name == "set" and arguments[:1] == ["--"]:
            self._words.assign(unknown.ARGUMENTS, tuple(arguments[1:]))
        elif name == "set" and (sign := re.match(r"([-+])(\w*a|o allexport)", " ".join(arguments))):
            self._words.assign(EXPORTS_ALL, "1" * (sign[1] == "-"))
        elif (
            name == "printf"
            and len(arguments) == 4
            and _ONE_STRING.fullmatch(f"{arguments[0]} {arguments[2]}")
        ):
            self._words.assign(arguments[1], arguments[2].replace("%s", arguments[3]))
        elif name == "read" and (fields := self._fields(arguments, fed)):
            self._words.variables |= fields
        elif name in _READERS or [name, *arguments[:1]] == ["printf", "-v"]:
            for variable in filter(str.isidentifier, arguments):
                self._words.assign(variable, unknown.output_of(name))
            return (name != "getopts" or bool(self._words.get("@"))) and unknown.output_of(name)
        elif name == "test":
            return Condition(arguments, self._words.is_empty, globs=False).truth()
        return name != "false"

    def _fields(self, arguments: list[str], fed: str | None) -> dict[str, str]:
        """Of `IFS=, read -r A B <<< 1,2`, where each name gets one plain field."""
        names, joint = [word for word in arguments if word != "-r"], self._words.scalar("IFS")
        fields = (fed or "").split((joint or "\n") if unknown.is_known(joint) else None)
        is_plain = all(re.fullmatch(r"\w+", word, re.ASCII) for word in names + fields)
        return (
            dict(zip(names, fields, strict=True)) if is_plain and len(names) == len(fields) else {}
        )

    def _call(self, body: Node, arguments: list[str]) -> Truth:
        words = self._words
        outer = (words.variables[unknown.ARGUMENTS], words.in_function)
        words.variables[unknown.ARGUMENTS], words.in_function = tuple(arguments), True
        self._flow.variables.shadowed.append({})
        try:
            return self._flow.run(body)
        except Jump as jump:
            if jump.word != "return":
                raise
            return unknown.derived()
        finally:
            words.variables[unknown.ARGUMENTS], words.in_function = outer
            words.variables.pop(MAY_HAVE_LEFT, None)
            words.variables |= self._flow.variables.shadowed.pop()

    def _run_inner(self, text: str) -> Truth:
        try:
            return self._run_text(text)
        except InputError as error:
            error.line = None  # it would count the lines of `text`
            raise

    def _source(self, name: str, arguments: list[str]) -> None:
        if (path := self.places.find(name, self._folder)) is None:
            self.unread.append(os.path.basename(unknown.plain(name)) or "a file")
            return
        variables = self._words.variables
        outer = variables[unknown.ARGUMENTS]
        variables[unknown.ARGUMENTS] = tuple(arguments) or outer
        try:
            self._run_file(path, read_text(path, MAX_SCRIPT_BYTES))
        except InputError as error:
            raise InputError.of(error, file=path) from None
        except Jump as jump:
            if jump.word != "return":
                raise
        self._words.variables |= {unknown.ARGUMENTS: outer} if arguments else {}
        self._words.variables.pop(MAY_HAVE_LEFT, None)

    def _run_file(self, path: Path, text: str) -> Truth:
        self.places.running.append(path)
        try:
            run = partial(self._run_text, unknown.without_reserved(text))
            return self._with({"BASH_SOURCE": str(path)}, run)
        finally:
            self.places.running.pop()

    @property
    def _folder(self) -> str:
        return str(self._words.variables.get(FOLDER, ""))


def _spread(words: list[str]) -> tuple[str, ...]:
    """A wrapper may be given all the flags as one quoted word."""
    return tuple(part for word in words for part in (word.split() if " --" in word else [word]))


def _has_document(redirect: Node) -> bool:
    return [child.type for child in redirect.children[-2:]] == ["heredoc_body", "heredoc_end"]
