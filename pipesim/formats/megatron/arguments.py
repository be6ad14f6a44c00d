"""Megatron's arguments, from a command line or from a log, under the names that a log prints."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pipesim.errors import InputError
from pipesim.formats.imported import Undecided
from pipesim.formats.shell import unknown
from pipesim.spec import values

T = TypeVar("T")
D = TypeVar("D")

_FLAG = re.compile(r"(?:--|[–—]-?)([A-Za-z][\w-]*)(?::|=(.*))?", re.DOTALL)
_RENAMED = {
    "fp8_format": "fp8",
    "fp4_format": "fp4",
    "num_moe_experts": "num_experts",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "overlap_p2p_communication": "overlap_p2p_comm",
    "microbatch_group_size_per_virtual_pipeline_stage": "microbatch_group_size_per_vp_stage",
}
_TURNS_OFF = {
    "disable_bias_linear": "add_bias_linear",
    "no_position_embedding": "add_position_embedding",
    "no_moe_grouped_gemm": "moe_grouped_gemm",
    "disable_moe_grouped_gemm": "moe_grouped_gemm",
    "no_overlap_p2p_communication": "overlap_p2p_comm",
}
_UNSET = (["None"], ["False"])
_WORDS_FOR_OFF = ("false", "none", "0")


class Arguments:
    """Reading a value that the script leaves open raises Undecided."""

    def __init__(
        self,
        given: dict[str, list[str]],
        spelled: dict[str, str] | None = None,
        dashes: bool = True,
    ) -> None:
        self.given, self.dashes = given, dashes
        self.is_log = spelled is None  # so it lists every argument, those left at defaults too
        self.consulted: set[str] = set()
        self.doubts: dict[str, str] = {}  # of flags that may or may not be passed
        self.open: dict[str, str] = {}  # why a launcher's settings do not give an argument
        self._after: list[tuple[str, int, str]] = []  # unknown words: their flag, and position
        self._switches: set[str] = set()
        self._spelled = spelled or {}

    @classmethod
    def of_words(cls, words: Iterable[str]) -> Arguments:
        """The last of a repeated flag wins."""
        arguments = cls({}, {})
        current: list[str] = []
        name = ""
        for word in words:
            if not (match := _FLAG.fullmatch(unknown.plain(word))):
                if not unknown.plain(word):
                    arguments._after.append((name, len(current), word))
                current.append(word)
                continue
            written = match[1].lower().replace("-", "_")
            name = _TURNS_OFF.get(written) or _RENAMED.get(written, written)
            current = ["false"] if written in _TURNS_OFF else [match[2]] if match[2] else []
            arguments.given[name], arguments._spelled[name] = current, f"--{match[1].lower()}"
            arguments.doubts.pop(name, None)
            if not unknown.is_known(word):
                arguments.doubts[name] = word
        return arguments

    def put(self, name: str, words: list[str], spelled: str) -> None:
        self.given[name], self._spelled[name] = words, spelled

    def borrow(self, name: str, other: Arguments, own_name: str) -> None:
        """Another program's setting as one of these arguments. Messages keep its spelling."""
        words = other.given[own_name]
        if name in _TURNS_OFF:
            name, words = _TURNS_OFF[name], [str("".join(words).lower() == "false")]
        self.put(name := _RENAMED.get(name, name), words, other.flag(own_name))
        if own_name in other.doubts:
            self.doubts[name] = other.doubts[own_name]

    def has(self, name: str) -> bool:
        return self.given.get(name, ["None"]) != ["None"]

    def loose_words(self) -> list[str]:
        """The unknown words that are not a flag's value, and so may hold further flags."""
        return [word for name, position, word in self._after if position or name in self._switches]

    def flag(self, name: str) -> str:
        """The argument as its file spells it, for messages."""
        name = self._in_use(name)
        usual = f"--{name.replace('_', '-')}" if self.dashes else name
        return name if self.is_log else self._spelled.get(name, usual)

    def error(self, name: str, problem: str) -> InputError:
        return InputError(problem, key=self.flag(name))

    def switch(self, name: str, default: bool = False) -> bool:
        self._switches.update(name.split("|"))
        words = self._words(name)
        if words and self._is_setting(name) and not unknown.is_known(words[0]):
            raise self._undecided(name, words[0])
        return default if words is None else "".join(words[:1]).lower() not in _WORDS_FOR_OFF

    def _is_setting(self, name: str) -> bool:
        """Whether a switch is followed by its value, and not by whatever the command has next."""
        return not self.flag(name).startswith("--") or "_" in self.flag(name)

    def text(self, name: str) -> str | None:
        if (words := self._words(name)) is None:
            return None
        if not words:
            raise self.error(name, "has no value; add one after it")
        if not unknown.is_known(words[0]):
            raise self._undecided(name, words[0])
        return None if words[0] == "None" else words[0]

    def names(self, name: str) -> list[str] | None:
        """A list, which a log prints as `['a', 'b']` or `[<Scope.a: 1>]`."""
        if (words := self._words(name)) in (None, ["None"]):
            return None
        for word in words or ():
            if not unknown.is_known(word):
                raise self._undecided(name, word)
        return re.findall(r"(?<![\w+-])[a-z][\w+-]*+(?![.\w])", " ".join(words or ()).lower())

    def _words(self, name: str) -> list[str] | None:
        self.consulted.update(name.split("|"))
        for each in filter(self.open.__contains__, name.split("|")):
            raise Undecided(self.open[each])
        if (name := self._in_use(name)) in self.doubts:
            raise self._undecided(name, self.doubts[name])
        return self.given.get(name)

    def _in_use(self, names: str) -> str:
        """Of `a|b`, an argument's names in Megatron and its forks, the first that is set."""
        stated = [name for name in names.split("|") if name in self.given] or names.split("|")
        return min(stated, key=lambda name: self.given.get(name) in _UNSET)

    def word(self, name: str, default: str = "") -> str:
        return (self.text(name) or default).lower()

    def read(self, name: str, convert: Callable[[Any], T], default: D) -> T | D:
        if convert is values.flag:  # which has no value
            return convert(self.switch(name, bool(default)))
        text = self.text(name)
        try:  # DeepSpeed's fork takes some counts as lists, and logs them as [1].
            return default if text is None else convert(re.sub(r"^\[(\d+)\]$", r"\1", text))
        except ValueError as error:
            raise self.error(name, str(error)) from None

    def whole(self, name: str, default: int = 0, low: int = 1) -> int:
        return self.read(name, lambda text: values.whole(text, low), default)

    def required(self, name: str) -> int:
        if count := self.whole(name):
            return count
        raise Undecided(f"the file has no {self.flag(name)}")

    def _undecided(self, name: str, value: str) -> Undecided:
        return Undecided(f"{self.flag(name)} depends on {unknown.describe(unknown.causes(value))}")
