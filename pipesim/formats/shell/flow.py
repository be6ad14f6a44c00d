"""Follows a script's branches, loops and subshells.

Where a condition is unknown both branches are followed, and what they disagree on is unknown.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise

from tree_sitter import Node

from pipesim.errors import InputError
from pipesim.formats.shell import unknown
from pipesim.formats.shell.conditions import Condition, Truth, any_of, matches, negated
from pipesim.formats.shell.variables import Variables
from pipesim.formats.shell.words import MAX_ITEMS, STEP_WORK, Words, source_of

# Set after a `return` or `break` under an unknown condition, which puts what follows in doubt.
MAY_HAVE_LEFT = "#left"
_GROUPS = ("unary_expression", "binary_expression", "parenthesized_expression")


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, word: str) -> None:
        super().__init__(word)
        self.word = word


class Flow:
    """`run_command` is given each simple command, and returns whether it succeeds."""

    def __init__(self, words: Words, run_command: Callable[[Node], Truth]) -> None:
        self.words = words
        self.functions: dict[str, Node] = {}
        self.variables = Variables(words)
        self.doubts = 0  # unknown conditions around the current statement
        self._handlers: dict[str, Callable[[Node], Truth]] = {
            "command": run_command,
            "variable_assignment": self.variables.assign,
            "declaration_command": self.variables.declare,
            "unset_command": self.variables.unset,
            "function_definition": self._define,
            "test_command": self._test,
            "negated_command": lambda node: negated(self.run_all(node.children)),
            "list": self._list,
            "if_statement": lambda node: self._if(node.children),
            "case_statement": self._case,
            "for_statement": self._for,
            "c_style_for_statement": self._counting_for,
            "while_statement": self._while,
            "subshell": lambda node: self.isolated(lambda: self.run_all(node.children)),
            "pipeline": self._pipeline,
            "ERROR": self._unparsed,
        }

    def run(self, node: Node) -> Truth:
        self.words.spend(STEP_WORK)
        if node.children and node.children[0].type == "((":
            return self._is_not_zero(self.words.interpolated(node, 2, 2))
        handler = self._handlers.get(node.type)
        return handler(node) if handler else self.run_all(node.children)

    def run_all(self, nodes: Iterable[Node]) -> Truth:
        truth: Truth = True
        statements = iter(nodes)
        for node in statements:
            if doubt := self.words.variables.get(MAY_HAVE_LEFT):
                del self.words.variables[MAY_HAVE_LEFT]
                rest = partial(self.run_all, [node, *statements])
                self.branch(unknown.derived(*doubt), rest, lambda: True)
                self.words.variables[MAY_HAVE_LEFT] = doubt
                return unknown.derived(*doubt)
            if node.is_named and node.type != "comment" and not node.type.endswith("_redirect"):
                in_background = node.next_sibling and node.next_sibling.type == "&"
                truth = self.isolated(partial(self.run, node)) if in_background else self.run(node)
        return truth

    def branch(
        self, truth: Truth, then: Callable[[], Truth], otherwise: Callable[[], Truth]
    ) -> Truth:
        if isinstance(truth, bool):
            return then() if truth else otherwise()
        before, outcomes, truths = self.words.variables, [], set[Truth]()
        self.doubts += 1
        for side in (then, otherwise):
            self.words.spend(len(before))
            self.words.variables = dict(before)
            try:
                truths.add(side())
            except Jump as jump:
                if jump.word == "exit":  # nothing that it set is ever used
                    continue
                truths.add(truth)
                self.words.variables[MAY_HAVE_LEFT] = (truth,)
            outcomes.append(self.words.variables)
        self.doubts -= 1
        first, second = (outcomes or [before])[0], (outcomes or [before])[-1]
        self.words.variables = first
        for name in first.keys() | second.keys():
            if first.get(name) != second.get(name):
                one, other = first.get(name, ""), second.get(name, "")
                self.words.assign(name, unknown.either(one, other, truth))
        return truths.pop() if len(truths) == 1 else truth

    def _define(self, node: Node) -> Truth:
        name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
        if name and body:
            self.functions[source_of(name)] = body
        return True

    def _test(self, node: Node) -> Truth:
        globs = node.children[0].type == "[["
        leaves = list(_leaves(node.children[1:-1]))
        words = [
            self.words.pattern(leaf)
            if globs and before.type in ("=", "==", "!=")
            else self.words.text(leaf)
            for before, leaf in pairwise([node.children[0], *leaves])
        ]
        return Condition(words, self.words.is_empty, globs).truth()

    def _is_not_zero(self, expression: str) -> Truth:
        value = self.words.calculate(expression)
        return value != "0" if unknown.is_known(value) else value

    def _list(self, node: Node, run_last: Callable[[Node], Truth] | None = None) -> Truth:
        left, right = self.run(node.children[0]), partial(run_last or self.run, node.children[-1])
        if any(child.type == "&&" for child in node.children):
            return self.branch(left, right, lambda: False)
        return self.branch(left, lambda: True, right)

    def _if(self, parts: Sequence[Node]) -> Truth:
        """`parts` are a condition, `then`, a body, and the clauses that follow."""
        kinds = [part.type for part in parts]
        if "then" not in kinds:
            return self.run_all(parts)
        start = kinds.index("then")
        end = next((n for n, kind in enumerate(kinds) if kind.endswith("_clause")), len(parts))
        rest = [*parts[end].children, *parts[end + 1 :]] if parts[end:] else []
        truth = self.run_all(parts[:start])
        return self.branch(truth, lambda: self.run_all(parts[start:end]), lambda: self._if(rest))

    def _case(self, node: Node) -> Truth:
        subject = self.words.text(node.child_by_field_name("value"))

        def first_match(items: list[Node]) -> Truth:
            if not items:
                return True
            patterns = items[0].children_by_field_name("value")
            truth = any_of([matches(subject, self.words.pattern(pattern)) for pattern in patterns])
            body = [child for child in items[0].children if child not in patterns]
            return self.branch(truth, lambda: self.run_all(body), lambda: first_match(items[1:]))

        return first_match([child for child in node.children if child.type == "case_item"])

    def _for(self, node: Node) -> Truth:
        variable = node.child_by_field_name("variable")
        listed = node.children_by_field_name("value")

        def passes() -> Iterator[Truth]:
            for item in self.words.split(listed) if listed else self.words.get(unknown.ARGUMENTS):
                self.words.assign(source_of(variable or node), item)
                yield unknown.is_known(item) or unknown.derived(item)

        return self._loop(passes(), node)

    def _counting_for(self, node: Node) -> Truth:
        def calculate(part: str) -> Truth:
            clauses = (c for c in node.children_by_field_name(part) if c.is_named)
            truths = [self._is_not_zero(self.words.interpolated(clause)) for clause in clauses]
            return truths[-1] if truths else True

        def passes() -> Iterator[Truth]:
            calculate("initializer")
            while truth := calculate("condition"):
                yield truth
                calculate("update")

        return self._loop(passes(), node)

    def _while(self, node: Node) -> Truth:
        def passes() -> Iterator[Truth]:
            while True:
                truth = self.run_all(node.children_by_field_name("condition"))
                if not (truth := negated(truth) if node.children[0].type == "until" else truth):
                    return
                yield truth

        return self._loop(passes(), node)

    def _loop(self, passes: Iterator[Truth], node: Node) -> Truth:
        """A loop of unknown length, or one that never ends, has one last pass in doubt."""
        body = node.children_by_field_name("body")
        for number, truth in enumerate(passes):
            if doubt := self.words.variables.pop(MAY_HAVE_LEFT, None):
                truth = unknown.derived(*doubt)
            elif number >= MAX_ITEMS:
                truth = unknown.derived()
            try:
                self.branch(truth, lambda: self.run_all(body), lambda: True)
            except Jump as jump:
                if jump.word == "break":
                    break
                if jump.word != "continue":
                    raise
            if truth is not True:
                break
        self.words.variables.pop(MAY_HAVE_LEFT, None)
        return True

    def _pipeline(self, node: Node) -> Truth:
        """Each step runs in a subshell."""
        first, *others = node.named_children
        body = first.child_by_field_name("body") if first.type == "redirected_statement" else None

        def piped(step: Node) -> Truth:
            return [self.isolated(partial(self.run, each)) for each in (step, *others)][-1]

        # The parser takes `a && b 2>&1 | c` for `(a && b) | c`.
        return self._list(body, piped) if body and body.type == "list" else piped(first)

    def isolated(self, run: Callable[[], Truth]) -> Truth:
        """As in a subshell, whose assignments, functions and exits stay inside it."""
        before = (self.words.variables, self.functions)
        self.words.spend(len(before[0]) + len(before[1]))
        self.words.variables, self.functions = dict(before[0]), dict(before[1])
        try:
            with suppress(Jump):
                return run()
            return unknown.derived()
        finally:
            self.words.variables, self.functions = before

    def _unparsed(self, node: Node) -> Truth:
        if re.search(r"\w=|--\w", source_of(node)):
            raise InputError(
                "pipesim cannot parse the script from here; check its quotes and brackets, "
                "or import its flags or its log",
                line=node.start_point.row + 1,
            )
        return unknown.derived()


def _leaves(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.type in _GROUPS:
            yield from _leaves(node.children)
        else:
            yield node
