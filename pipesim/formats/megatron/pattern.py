"""Megatron's two ways of saying what each layer is: a hybrid pattern, and lists of 0 and 1."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from pipesim.errors import shown
from pipesim.formats.megatron.arguments import Arguments
from pipesim.spec import values
from pipesim.spec.model_keys import MAX_LAYERS

HYBRID = "hybrid_layer_pattern|hybrid_override_pattern"
_SYMBOLS = str.maketrans("+DK", "**G")  # latent attention, sparse attention, Kimi's delta net
_LIST_PART = re.compile(r"\[([01](?:,[01])*+)\](?:\*([0-9]{1,4}))?")


class Hybrid(NamedTuple):
    written: str = ""  # the layers' symbols, as Megatron has them
    split: tuple[int, ...] = ()  # if the pattern gives one
    predictions: tuple[str, ...] = ()  # the symbols of each depth

    @property
    def symbols(self) -> str:
        return self.written.translate(_SYMBOLS)


def read_hybrid(arguments: Arguments) -> Hybrid:
    def read(text: str) -> Hybrid:
        main, *predictions = text.strip("'\"").upper().split("/")
        stages, written = main.split("|"), main.replace("|", "")
        if not re.fullmatch(rf"[-*+MGKDE]{{1,{MAX_LAYERS}}}", written):
            raise ValueError(
                f"expected up to {MAX_LAYERS} of the symbols M G K * + D - E, not {shown(text)}; "
                "give another model as --set model=config.json"
            )
        return Hybrid(written, tuple(map(len, stages)) * (len(stages) > 1), tuple(predictions))

    return arguments.read(HYBRID, read, Hybrid())


def format_hybrid(symbols: str, counts: Sequence[int], predictions: Sequence[str]) -> str:
    ends = accumulate(counts)
    stages = (symbols[end - count : end] for count, end in zip(counts, ends, strict=True))
    return "/".join(("|".join(stages), *predictions))


def read_marks(arguments: Arguments, name: str, layers: int, at_period: int) -> list[int] | None:
    """0 or 1 for each layer. A number n marks every nth with `at_period`: the first if that is 1.

    A list is a Python expression such as `([0]*3+[1]*58)`, which is not evaluated.
    """

    def read(text: str) -> list[int]:
        if text.isdecimal():
            period, first = values.whole(text), 1 - at_period
            return [at_period ^ bool((layer + first) % period) for layer in range(layers)]
        expression = re.sub(r"\s", "", text).strip("'\"")
        group = re.fullmatch(r"\(*([^()]*)\)(?:\*([0-9]{1,4}))?\)*", expression)
        marks: list[int] = []
        for part in (group[1] if group else expression).split("+"):
            if not (match := _LIST_PART.fullmatch(part)):
                raise ValueError(
                    f"expected a number or a list such as [0]*3+[1]*58, not {shown(text)}"
                )
            listed = [int(mark) for mark in match[1].split(",")[:layers]]
            marks = (marks + listed * min(int(match[2] or 1), -(-layers // len(listed))))[:layers]
        marks = (marks * min(int(group[2] or 1), layers) if group else marks)[:layers]
        return marks + marks[-1:] * (layers - len(marks))  # under --set model.layers

    return None if arguments.text(name) == "-1" else arguments.read(name, read, None)  # MindSpeed


def format_marks(marks: Sequence[bool]) -> str:
    runs = (f"[{mark:d}]*{len(list(run))}" for mark, run in groupby(marks))
    return f"({'+'.join(runs)})"
