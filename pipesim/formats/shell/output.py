"""What `$(...)` prints, for the commands that scripts calculate and find their folder with."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator

from tree_sitter import Node

from pipesim.formats.shell import unknown
from pipesim.formats.shell.words import Words, sequence, source_of

FOLDER = "#folder"  # the variable that holds where `cd` has gone
_OF_PATH: dict[str, Callable[[str], str]] = {
    "dirname": lambda path: os.path.dirname(path) or ".",
    "basename": os.path.basename,
    "realpath": os.path.normpath,
    "readlink": os.path.normpath,
}


def output_of(substitution: Node, words: Words) -> str:
    inner = substitution.named_children
    is_piped = len(inner) == 1 and inner[0].type == "pipeline"
    steps = inner[0].named_children if is_piped else list(_in_turn(inner))
    if steps and steps[0].type == "variable_assignment" and source_of(steps[0]).startswith("IFS="):
        words.assign("IFS", words.text(steps.pop(0).child_by_field_name("value")))
    if not steps or any(step.type != "command" for step in steps):
        return unknown.output_of(source_of(substitution).strip("$(` \n").partition(" ")[0])
    name, *arguments = words.of_command(steps[0]) or [""]
    text, rest = " ".join(arguments), [source_of(step).strip() for step in steps[1:]]
    if name == "cd" and rest in (["pwd"], ["pwd", "-P"], ["pwd -P"]):
        return folder_after(arguments, words)
    if name == "pwd" and not rest and FOLDER in words.variables:
        return str(words.variables[FOLDER])
    if (name, rest) in (("expr", []), ("echo", ["bc"])):
        return words.calculate(text)
    if name == "echo" and not rest and not re.match(r"-\w", text):
        return text
    if name == "seq" and not rest:
        return " ".join(sequence(arguments))
    paths = [word for word in arguments if not word.startswith("-")]
    if name in _OF_PATH and not rest and len(paths) == 1 and unknown.is_known(text):
        return _OF_PATH[name](paths[0])
    return unknown.output_of(name)


def folder_after(arguments: list[str], words: Words) -> str:
    """Where `cd` with these arguments goes."""
    target = next((word for word in arguments if not word.startswith("-")), unknown.derived())
    path = os.path.join(str(words.variables.get(FOLDER, "")), target)
    return os.path.normpath(path) if unknown.is_known(path) else path


def _in_turn(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.type in ("list", "redirected_statement"):
            yield from _in_turn(node.named_children)
        elif node.type != "file_redirect":
            yield node
