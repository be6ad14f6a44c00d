"""The strategy file: the stage and the layout of each parameter."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipesim import files
from pipesim.errors import InputError, shown
from pipesim.nn.parallel.layout import Axes, Layout, numbered_layout

FORMAT = "pipesim-strategy"
VERSION = 1
MAX_BYTES = 64 * 2**20
MAX_DEVICES = 4096
PREFIX_PATTERN = r"^[^/\\:\x00]{0,200}$"
_STATE_NAMES = ("accum", "moments", "moment1", "moment2")
AnyPath = str | PathLike[str]


class Placement(NamedTuple):
    """One stage's copy of a parameter. A tied weight has two."""

    name: str
    stage: int
    layout: Layout
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Strategy:
    """The one inside a checkpoint also has the checkpoint's id and the prefix of its files."""

    placements: tuple[Placement, ...]
    checkpoint: str | None = None
    prefix: str | None = None

    @cached_property
    def ranks(self) -> list[int]:
        return sorted({r for place in self.placements for r in place.layout.rank_list}) or [0]

    @cached_property
    def by_name(self) -> dict[str, list[Placement]]:
        places: dict[str, list[Placement]] = {}
        for place in sorted(self.placements, key=lambda place: place.stage):
            places.setdefault(place.name, []).append(place)
        return places

    def placements_of(self, tensor: str) -> list[Placement]:
        """Optimizer state, named `moment1.fc.weight`, lies as its parameter does.

        There are none for a tensor that every rank holds whole, such as the step count.
        """
        prefix, _, rest = tensor.partition(".")
        is_state = prefix in _STATE_NAMES and tensor not in self.by_name
        return self.by_name.get(rest if is_state else tensor, [])

    def placement_on(self, rank: int, tensor: str) -> Placement | None:
        places = self.placements_of(tensor)
        return next((place for place in places if rank in place.layout.rank_list), None)

    def cut_on(self, rank: int, tensor: str) -> str:
        """Which block the rank holds, such as `axis 0: 1/2`; empty for the whole tensor."""
        if (place := self.placement_on(rank, tensor)) is None:
            return ""
        layout = place.layout
        cuts = enumerate(zip(layout.block_of(rank), layout.shards_per_axis, strict=True))
        return ", ".join(f"axis {axis}: {n + 1}/{count}" for axis, (n, count) in cuts if count > 1)

    def stamped(self, contents: str, prefix: str | None = None) -> Strategy:
        """That of a checkpoint, whose id follows from its layout and a summary of its values."""
        text = contents + Strategy(self.placements).to_json()
        return Strategy(self.placements, hashlib.sha256(text.encode()).hexdigest()[:16], prefix)

    def to_json(self) -> str:
        entries = (
            f" {json.dumps(f'{place.stage}-{place.name}')}: {json.dumps(_entry(place))}"
            for place in self.placements
        )
        head = {"format": FORMAT, "version": VERSION}
        head |= {"checkpoint": self.checkpoint, "prefix": self.prefix} if self.checkpoint else {}
        return json.dumps(head)[:-1] + ', "parameters": {\n' + ",\n".join(entries) + "\n}}\n"


def _entry(place: Placement) -> dict[str, Any]:
    layout = place.layout.to_dict()
    kept = {key: layout[key] for key in ("device_matrix", "tensor_map", "rank_list")}
    return {"name": place.name, "stage": place.stage, "shape": place.shape} | kept


def strategy_of_layouts(layouts: Mapping[str, Layout], stage: int) -> Strategy:
    """A layout without a `rank_list` of its own takes the stage's block of ranks."""
    places = []
    for name, layout in layouts.items():
        if not isinstance(layout, Layout):
            raise TypeError(f"{name}: expected a Layout, not {shown(layout)}")
        first = 0 if layout.has_own_ranks else stage * len(layout.rank_list)
        ranks = [first + rank for rank in layout.rank_list]
        moved = numbered_layout(layout.device_matrix, layout.to_dict()["tensor_map"], ranks)
        places.append(Placement(name, stage, moved))
    return Strategy(tuple(places))


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    stage: int = Field(0, ge=0)
    shape: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    device_matrix: tuple[Annotated[int, Field(ge=1)], ...] = Field(max_length=32)
    tensor_map: tuple[Axes, ...]
    rank_list: list[int]


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal["pipesim-strategy"]
    version: int = Field(ge=1)
    checkpoint: str | None = None
    prefix: str | None = Field(None, pattern=PREFIX_PATTERN)
    parameters: dict[str, _Entry]


def read_strategy(path: AnyPath) -> Strategy:
    file = Path(path)
    try:
        document = json.loads(files.read_text(file, MAX_BYTES))
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg.lower()}); correct it, or use save_strategy"
        raise InputError(problem, file=file, line=error.lineno) from None
    except RecursionError:
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError("not a strategy file; write one with save_strategy", file=file)
    refuse_newer(document.get("version"), file)
    try:
        parsed = _File.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['msg'].lower()}; correct it, or write the file with save_strategy"
        raise InputError(problem, key=".".join(map(str, first["loc"])), file=file) from None
    places = tuple(_placement(entry, key, file) for key, entry in parsed.parameters.items())
    return Strategy(places, parsed.checkpoint, parsed.prefix)


def refuse_newer(version: object, file: Path) -> None:
    if str(version).isdecimal() and float(str(version)) > VERSION:
        problem = f"{version} is newer than this pipesim reads ({VERSION}); upgrade pipesim"
        raise InputError(problem, key="version", file=file)


def _placement(entry: _Entry, key: str, file: Path) -> Placement:
    try:
        if math.prod(entry.device_matrix) > MAX_DEVICES:
            raise InputError(f"is past the limit of {MAX_DEVICES} devices", key="device_matrix")
        layout = numbered_layout(entry.device_matrix, entry.tensor_map, entry.rank_list)
        if entry.shape is not None:
            layout.block_shape(entry.shape)
    except InputError as error:
        raise InputError(error.problem, key=f"parameters.{key}.{error.key}", file=file) from None
    return Placement(entry.name, entry.stage, layout, entry.shape)


def merge_pipeline_strategys(src_strategy_dirs: AnyPath, dst_strategy_file: AnyPath) -> None:
    """Join the `*.json` strategies of a folder, one per stage or per rank, into one file."""
    folder, target = Path(src_strategy_dirs), Path(dst_strategy_file)
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder}: not a folder; name the one with the strategy files")
    sources = [file for file in sorted(folder.glob("*.json")) if file.resolve() != target.resolve()]
    if not sources:
        raise InputError("holds no *.json strategy; write them with save_strategy", file=folder)
    files.write_text(target, Strategy(tuple(_merged(sources))).to_json())


def _merged(sources: list[Path]) -> Iterable[Placement]:
    seen: dict[tuple[int, str], tuple[Placement, Path]] = {}
    for file in sources:
        for place in read_strategy(file).placements:
            first, origin = seen.setdefault((place.stage, place.name), (place, file))
            if _entry(first) != _entry(place):
                problem = f"lies otherwise than in {origin.name}; keep the files of one run only"
                raise InputError(problem, key=place.name, file=file)
    places = sorted((place for place, _ in seen.values()), key=lambda place: place.stage)
    stages = {place.stage for place in places}
    if missing := set(range(len(stages))) - stages:
        raise InputError(f"has no file for stage {min(missing)}; add it", file=sources[0].parent)
    return places
