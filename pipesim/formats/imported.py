"""What an import found in a file, what it could not decide, and what it had to leave out."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pipesim.errors import InputError, ScenarioError, placed_in
from pipesim.formats.scenario_yaml import (
    Changes,
    Draft,
    dump_scenario,
    read_draft,
    with_not_modelled,
)
from pipesim.spec import values
from pipesim.spec.document import MAX_RANKS
from pipesim.spec.job import even_split
from pipesim.spec.model import Model
from pipesim.spec.model_keys import MAX_LAYERS
from pipesim.spec.scenario import Scenario
from pipesim.spec.settings import Settings, with_changes
from pipesim.units import GIB

IMPORT_VERSION = 1
_LIMITS = {"model.layers": MAX_LAYERS, "parallel.pp": MAX_RANKS}
_PLACEHOLDERS = {
    "model": "PRESET_OR_CONFIG",
    "cluster.accelerator": "NAME",
    "parallel.layers_per_stage": "[N,N,...]",
    "training.dtype": "bf16|fp16|fp32|fp8",
    "training.recompute": "none|selective|full",
    "training.framework": "NAME",
    "schedules": "NAME",
}


class Undecided(Exception):
    """The file does not settle a value. Without a reason, it only waits for another key."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Measured:
    step_time_s: float | None = None
    peak_memory_by_rank: Mapping[int, int] = field(default_factory=dict)  # allocated bytes
    crash: Mapping[str, float] | None = None  # an out-of-memory error, by the keys of `Crash`

    @property
    def peak_memory_bytes(self) -> int | None:
        return max(self.peak_memory_by_rank.values(), default=None)

    def to_settings(self) -> Settings:
        peak = self.peak_memory_bytes
        stated = {
            "step_time_s": self.step_time_s and float(f"{self.step_time_s:.6g}"),
            "peak_memory_gib": peak and round(peak / GIB, 3),
            "memory_kind": peak and "allocated",
            "out_of_memory": self.crash is not None,
            "crash": self.crash and dict(self.crash),
        }
        return {key: value for key, value in stated.items() if value}


class Imported:
    """A reader fills this in key by key. `changes` are the user's, and win over the file."""

    def __init__(self, file: Path, kind: str, changes: Changes | None = None) -> None:
        self.file = file
        self.kind = kind
        self.changes = {key.strip().lower(): value for key, value in (changes or {}).items()}
        self.missing: dict[str, str] = {}  # scenario key: why the file does not decide it
        self.unmodelled: list[str] = []
        self.assumed: list[str] = []
        self.measured = Measured()
        self.arguments: object = None  # Megatron's, if the file came down to them
        self.is_model_only = False  # so that nobody expects a whole scenario
        self._found: dict[str, Any] = {}
        self._waiting: set[str] = set()
        self._switches: set[str] = set()
        self._settled: set[str] = set()

    def decide(self, key: str, read: Callable[[], object], *, switch: bool = False) -> None:
        """Set the key to what `read` returns, unless that is None or the user has set it."""
        if not self._settled.isdisjoint((key, key.partition(".")[0])):
            return
        if self._is_given(key):
            self._found[key] = None  # keeps its place in the order
            return
        try:
            self._found[key] = read()
        except Undecided as undecided:
            self._waiting.add(key)
            if undecided.reason:
                self.missing[key] = undecided.reason
            if switch:
                self._switches.add(key)

    def settle(self, key: str, read: Callable[[], object]) -> None:
        """Decide a key, or a whole section, so that a later reader leaves it alone."""
        self.decide(key, read)
        self._settled.add(key)

    def put(self, key: str, value: object) -> None:
        self.decide(key, lambda: value)

    def lack(self, key: str, reason: str) -> None:
        def read() -> None:
            raise Undecided(reason)

        self.decide(key, read)

    def put_split(self, read: Callable[[], tuple[int, ...]]) -> None:
        """An even split is left out, so that `plan` searches it and other schedules can use it."""

        def uneven() -> list[int] | None:
            counts = read()
            return None if len(set(counts)) == 1 else list(counts)

        self.decide("parallel.layers_per_stage", uneven)

    def value(self, key: str) -> Any:
        """The key's value so far, or None. Raises Undecided if the key waits to be supplied."""
        section, _, name = key.partition(".")
        if key in self._waiting or (section in self._waiting and key not in self.changes):
            raise Undecided
        if key in self.changes:
            return self.changes[key]
        if section == "model" and (self._is_given("model") or self._found.get("model")):
            return getattr(self._whole_model, name)
        if isinstance(given := self.changes.get(section), Mapping):
            return given.get(name)
        return self._found.get(key)

    def count(self, key: str, default: int = 1) -> int:
        value = self.value(key)
        try:
            return values.whole(value or default, 1, _LIMITS.get(key, values.MAX_COUNT))
        except ValueError as error:
            raise InputError(str(error), key=key) from None

    def replica_devices(self) -> int:
        return math.prod(self.count(f"parallel.{name}") for name in ("pp", "tp", "cp"))

    def replicas(self) -> int:
        each = self.replica_devices()
        return max(1, self.count("cluster.devices") // each)

    def split(self, chunks: int) -> tuple[int, ...]:
        """The layers of each stage, as the file or the user has placed them."""
        stages, split = chunks * self.count("parallel.pp"), self.value("parallel.layers_per_stage")
        if split == "balanced":
            raise Undecided("its counts for each stage need a fixed split")
        if not isinstance(split, list) or not split:
            return even_split(self.count("model.layers"), stages)
        try:
            return values.each(split, lambda count: values.whole(count, low=0))
        except ValueError as error:
            raise InputError(str(error), key="parallel.layers_per_stage") from None

    def _is_given(self, key: str) -> bool:
        whole = {key, key.partition(".")[0], key.partition(".")[0] + ".preset"}
        return not whole.isdisjoint(self.changes)

    @cached_property
    def _whole_model(self) -> Model:
        return Model.parse(self.settings["model"], "model")

    @property
    def settings(self) -> Settings:
        found = {key: self.changes.get(key, value) for key, value in self._found.items()}
        stated = {key: value for key, value in found.items() if value is not None}
        settings = with_changes({}, stated)
        if measured := self.measured.to_settings():
            settings["measured"] = measured
        settings = with_not_modelled(settings, map(_one_line, self.unmodelled))
        return read_draft(with_changes(settings, self.changes)).settings

    def scenario(self) -> Scenario:
        """Raises ScenarioError, naming each missing key with the `--set` that supplies it."""
        if self.missing:
            lines = "".join(f"\n  {line}" for line in self.missing_lines())
            if "argument $" in lines or "depends on $" in lines:
                lines += (
                    "\nOr give the script's own inputs, such as --var TP=4, or --var 2=70B for $2."
                )
            raise ScenarioError(f"does not decide these; supply them:{lines}", file=self.file)
        with placed_in(self.file):
            return Draft(self.settings, self.file).build()

    def missing_lines(self) -> list[str]:
        def option(key: str) -> str:
            value = "true|false" if key in self._switches else _PLACEHOLDERS.get(key, "N")
            return f"--set {shlex.quote(f'{key}={value}')}"

        return [_one_line(f"{option(key)}  ({reason})") for key, reason in self.missing.items()]

    def notes(self) -> list[str]:
        assumed = [f"assumed: {note}" for note in self.assumed]
        return list(map(_one_line, assumed + [f"not modelled: {n}" for n in self.unmodelled]))

    def to_yaml(self) -> str:
        comments = [_one_line(f"Imported from {self.file.name}, {self.kind}.")]
        if peaks := self.measured.peak_memory_by_rank:
            listed = ", ".join(f"{rank}: {size / 2**20:.0f}" for rank, size in peaks.items())
            comments.append(f"measured: peak allocated MiB by rank, {listed}")
        comments += [_one_line(f"assumed: {note}") for note in self.assumed]
        comments += [f"missing: {line}" for line in self.missing_lines()]
        return "".join(f"# {comment}\n" for comment in comments) + dump_scenario(self.settings)

    def to_dict(self) -> dict[str, Any]:
        try:  # an incomplete scenario has not been checked
            json.dumps(self.settings, allow_nan=False)
        except ValueError:
            raise InputError("a value is not a finite number; correct it", file=self.file) from None
        return {
            "version": IMPORT_VERSION,
            "scenario": self.settings,
            "missing": self.missing,
            "assumed": self.assumed,
            "unmodelled": self.unmodelled,
            "measured": {
                "step_time_s": self.measured.step_time_s,
                "peak_memory_bytes": self.measured.peak_memory_bytes,
                "out_of_memory": self.measured.crash is not None,
                "peak_memory_bytes_by_rank": dict(self.measured.peak_memory_by_rank),
            },
        }


def _one_line(text: str) -> str:
    """Text from a user's file, safe inside a comment or a terminal."""
    return "".join(char if char.isprintable() else " " for char in text)[:1000]
