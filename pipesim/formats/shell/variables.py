"""Assignments and declarations.

A variable's attributes are variables too, so that branches and subshells keep them apart.
"""

from __future__ import annotations

from tree_sitter import Node

from pipesim.formats.shell import unknown
from pipesim.formats.shell.conditions import Truth
from pipesim.formats.shell.unknown import Value
from pipesim.formats.shell.words import Words, source_of

EXPORTS_ALL = "#set -a"
_ATTRIBUTES = "ilurx"  # integer, lower case, upper case, read-only, exported
_IMPLIED = {"export": "-x", "readonly": "-r"}


def attribute(letter: str, name: str) -> str:
    return f"#{letter} {name}"


class Variables:
    def __init__(self, words: Words) -> None:
        self.words = words
        self.shadowed: list[dict[str, Value]] = []  # by `local`, in each running function

    def exported(self) -> dict[str, str]:
        """What a program that the script starts finds in its environment."""
        texts = {n: v for n, v in self.words.variables.items() if isinstance(v, str)}
        self.words.spend(len(texts))
        return {name: text for name, text in texts.items() if self._has("x", name)}

    def _has(self, letter: str, name: str) -> bool:
        return bool(self.words.variables.get(attribute(letter, name)))

    def assign(self, node: Node) -> Truth:
        target, given = node.child_by_field_name("name"), node.child_by_field_name("value")
        if target is None:
            return True
        name = source_of(target).partition("[")[0]
        if self._has("r", name):
            return False
        if self.words.variables.get(EXPORTS_ALL):
            self.words.assign(attribute("x", name), "1")
        if name in self.words.tables:
            return self._assign_keyed(name, target.child_by_field_name("index"), given)
        before = self.words.pinned.get(name, self.words.variables.get(name))
        items = (before,) if isinstance(before, str) else before or ()
        appends = any(child.type == "+=" for child in node.children)
        if given is not None and given.type == "array":
            listed = self.words.split(given.named_children)
            if any(self._has(letter, name) for letter in "ilu"):
                listed = [self._typed(name, "", item) for item in listed]
            self.words.assign(name, items * appends + tuple(listed))
            return True
        text, position = self.words.text(given), "0"
        if index := target.child_by_field_name("index"):
            position = self.words.calculate(self.words.text(index))
        if not position.isdecimal() or int(position) > len(items):
            self.words.assign(name, unknown.derived(position))
            return True
        at = int(position)
        text = self._typed(name, "".join(items[at : at + 1]) * appends, text)
        changed = (*items[:at], text, *items[at + 1 :])
        self.words.assign(name, changed if index or isinstance(before, tuple) else changed[0])
        return True

    def _typed(self, name: str, start: str, added: str) -> str:
        marks = (str(self.words.variables.get(attribute(letter, name), "")) for letter in "ilu")
        if not unknown.is_known(doubt := "".join(marks)):
            return unknown.derived(doubt)
        if self._has("i", name):
            return self.words.calculate(f"({start or 0}) + ({added or 0})")
        if not unknown.is_known(text := start + added):
            return text
        return (
            text.lower() if self._has("l", name) else text.upper() if self._has("u", name) else text
        )

    def _assign_keyed(self, name: str, index: Node | None, given: Node | None) -> Truth:
        """An associative array is one variable for each of its keys."""
        if index:
            entries = [f"[{self.words.text(index)}]={self.words.text(given)}"]
        else:
            entries = [self.words.text(item) for item in given.named_children] if given else []
        for key, _, value in (entry.partition("=") for entry in entries):
            self.words.assign(name + key, value)
        return True

    def declare(self, node: Node) -> Truth:
        keyword = node.children[0].type
        options = [source_of(child) for child in node.children if child.type == "word"]
        options.append(_IMPLIED.get(keyword, ""))
        on, off = ("".join(o for o in options if o.startswith(sign)) for sign in "-+")
        is_local = keyword not in _IMPLIED and "g" not in on and self.shadowed
        for child in node.named_children:
            if child.type not in ("variable_name", "variable_assignment"):
                continue
            name = source_of(child.child_by_field_name("name") or child)
            if is_local:
                self._shadow(name, is_bare=child.type == "variable_name")
            if "A" in on:
                self.words.tables.add(name)
            for letter in _ATTRIBUTES.replace("r", ""):
                if letter in on + off:
                    self.words.assign(attribute(letter, name), "1" * (letter in on))
            if "n" in on and keyword != "export":  # another variable's second name
                self.words.assign(name, unknown.derived())
            elif child.type == "variable_assignment":
                self.assign(child)
            if "r" in on:
                self.words.assign(attribute("r", name), "1")
        return True

    def _shadow(self, name: str, is_bare: bool) -> None:
        self.shadowed[-1].setdefault(name, self.words.get(name))
        for key in (attribute(letter, name) for letter in _ATTRIBUTES):
            self.shadowed[-1].setdefault(key, self.words.variables.pop(key, ""))
        if is_bare:
            self.words.assign(name, "")

    def unset(self, node: Node) -> Truth:
        for name in filter(str.isidentifier, self.words.split(node.named_children)):
            self.words.assign(name, "")
            for letter in _ATTRIBUTES:
                self.words.variables.pop(attribute(letter, name), None)
        return True
