"""A launcher is a table that turns its settings into Megatron's arguments."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pipesim.errors import InputError, shown
from pipesim.files import is_file
from pipesim.formats.imported import Imported, Undecided
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.job import read_job
from pipesim.formats.shell import unknown
from pipesim.spec.section import preset_names

Settings = dict[str, list[str]]  # the words of each setting, by its dotted name in lower case
_MOST_LINKS = 3
_WITHOUT_EFFECT = ("none", "false", "0", "[]", "causal_lm", "normal")
_SAME_SHAPE = re.compile(
    r"^(meta|nvidia)|config|instruct|thinking|base|chat|hf$|bf16|fp8|2507|_(pretrain|finetune|sft|peft|lora)\w*|v0[.]?1$"
)


@dataclass(frozen=True)
class Launcher:
    title: str
    recognises: Callable[[Settings], object]
    sections: tuple[str, ...] = ("",)  # those whose keys are named as Megatron's arguments
    names: Mapping[str, str] = field(default_factory=dict)  # its own, for each of Megatron's
    defaults: str = ""  # as `name=value`, where they are not Megatron's
    adapt: Callable[[Launch], None] = lambda launch: None
    effects: Mapping[str, str] = field(default_factory=dict)  # not modelled, by its own names


class Launch:
    """`own` has the settings as the launcher names them, and `given` as Megatron does."""

    def __init__(
        self, launcher: Launcher, imported: Imported, own: Arguments, devices: Callable[[], int]
    ) -> None:
        self.imported, self.own, self.devices = imported, own, devices
        self.given = Arguments({}, {}, own.dashes)
        for section in launcher.sections:
            for name in filter(own.has, own.given):  # a null leaves another section's value
                if name.startswith(section) and "." not in (short := name.removeprefix(section)):
                    self.given.borrow(short, own, name)
        for ours, theirs in launcher.names.items():
            for name in reversed(theirs.split("|")):
                if own.has(name):
                    self.given.borrow(ours, own, name)
                    self.given.consulted.add(name.rpartition(".")[2])
        for name, _, value in (default.partition("=") for default in launcher.defaults.split()):
            self.default(name, value or "true")
        self._launcher = launcher
        self.late: dict[str, Callable[[], object]] = {}  # scenario keys that need the others
        self.split: Callable[[], tuple[int, ...]] | None = None  # where it is not Megatron's

    def read(self) -> None:
        try:
            self._launcher.adapt(self)
            self._follow_core()
        except Undecided as undecided:
            fix = "write the value into a copy of the file"
            raise InputError(f"{undecided.reason}; {fix}") from None
        for names, effect in self._launcher.effects.items():
            for name in filter(self.own.has, names.split("|")):
                if "".join(self.own.given[name][:1]).lower() not in _WITHOUT_EFFECT:
                    self.imported.unmodelled.append(f"{self.own.flag(name)}: {effect}")
        self.given.consulted |= {name.rpartition(".")[2] for name in self.own.consulted}
        read_job(self.imported, self.given, self.devices, self.split)
        for key, read in self.late.items():
            self.imported.decide(key, read)

    def _follow_core(self) -> None:
        """Megatron Core has one setting for the gradients' type, and Megatron's flags two."""
        if self.given.has("grad_reduce_in_fp32"):
            in_fp32 = partial(self.given.switch, "grad_reduce_in_fp32")
            self.derive(
                accumulate_allreduce_grads_in_fp32=in_fp32,
                grad_reduce_in_bf16=lambda: not in_fp32() and self.given.switch("bf16"),
            )

    def default(self, name: str, value: object) -> None:
        if not self.given.has(name):
            self.given.given[name] = [str(value)]

    def derive(self, **reads: Callable[[], object]) -> None:
        """Give each of Megatron's arguments in turn what its function returns, if not None."""
        for name, read in reads.items():
            try:
                if (value := read()) is not None:
                    self.given.given[name] = [str(value)]
            except Undecided as undecided:
                self.given.open[name] = undecided.reason

    def set_dtype(self, name: str, default: str) -> None:
        def is_it(spellings: str) -> bool:
            if not (dtype := self.own.word(name, default)):
                raise Undecided(f"the file has no {name.partition('|')[0]}")
            return bool(re.search(spellings, dtype))

        self.derive(bf16=lambda: is_it("bf|^fp8"), fp16=lambda: is_it(r"fp16|\bfloat16|^16"))

    def unsplit_experts(self) -> None:
        """Megatron-Bridge's default under expert parallelism. Megatron's own is the tensor size."""
        given = self.given

        def size() -> int | None:
            is_split = given.whole("expert_model_parallel_size") > 1
            return (
                1 if is_split and not given.switch("vanilla_mbridge") else None
            )  # verl's older one

        if not given.has("expert_tensor_parallel_size"):
            self.derive(expert_tensor_parallel_size=size)

    def name_model(self, name: str) -> None:
        """The model is that of a checkpoint: a folder beside the file, or one with a preset."""

        def read() -> Any:
            path = "".join(self.own.given[name][:1]) if self.own.has(name) else ""
            folder = self.imported.file.parent / path
            if path and unknown.is_known(path) and is_file(folder / "config.json"):
                return str(folder.absolute() / "config.json")
            if preset := preset_for(unknown.after_last(path)):
                return preset
            named = shown(unknown.plain(path)) if unknown.plain(path) else "a model"
            raise Undecided(f"the file only names {named}; give its config.json or its hub id")

        def with_predictions() -> Any:
            depths = self.given.whole("mtp_num_layers", low=0)
            return {"preset": read(), "mtp_layers": depths} if depths else read()

        self.imported.settle("model", with_predictions)
        for rate in ("hidden_dropout", "attention_dropout"):
            self.default(rate, 0)

    def refuse_model(self, reason: str) -> None:
        def read() -> None:
            raise Undecided(reason)

        self.imported.settle("model", read)

    def note_length_limit(self) -> None:
        with suppress(Undecided):
            is_packed = self.given.switch("packing")
            shorter = "documents packed into each sequence" if is_packed else "shorter sequences"
            self.imported.unmodelled.append(
                f"{shorter}: the file gives only a limit on the length, so the time is an upper "
                "bound; what_if.seq_lens or what_if.documents states the real lengths"
            )


def has_sections(own: Settings, *sections: str) -> bool:
    return all(any(name.startswith(section) for name in own) for section in sections)


def preset_for(path: str) -> str | None:
    """Only a name that differs by words that change no size."""

    def bare(name: str) -> str:
        name = re.sub(r"llama.?3.?[13](?=\D|config)", "llama3", name.lower())
        return re.sub(r"[\W_]", "", _SAME_SHAPE.sub("", name))

    wanted = bare(path.rstrip("/").rpartition("/")[2])
    return next((name for name in preset_names("models") if bare(name) == wanted), None)


def flattened(value: Any, name: str = "") -> Settings:
    """Nested settings. OmegaConf's `${a.b}` is followed, and any other is unknown."""
    flat: Settings = {}

    def walk(node: Any, path: str) -> None:
        if isinstance(node, Mapping):
            for key, item in node.items():
                walk(item, f"{path}.{str(key).strip().lower().lstrip('-').replace('-', '_')}")
        else:
            flat[path.lstrip(".")] = [unknown.without_reserved(str(node))]

    walk(value, name)
    for _ in range(_MOST_LINKS):
        flat = {key: [_followed(text, key, flat)] for key, (text,) in flat.items()}
    return {
        key: [unknown.unset(text.strip("${.}")[:60]) if "${" in text or text == "???" else text]
        for key, (text,) in flat.items()
    }


def _followed(text: str, key: str, flat: Settings) -> str:
    def target(link: re.Match[str]) -> str:
        path = link[1].lower()
        beside = key.rpartition(".")[0] + path
        places = (beside,) if path.startswith(".") else (path, path.partition(".")[2])
        found = next((flat[place][0] for place in places if place in flat), "${")
        return link[0] if "${" in found else found[:200]

    text = re.sub(r"\$\{([\w.]+)\}", target, text) if "${" in text and len(text) < 500 else text
    product = re.fullmatch(r"\$\{multiply: *(\d{1,9}), *(\d{1,9})\}", text)
    return str(int(product[1]) * int(product[2])) if product else text
