"""Megatron's ways of placing layers on stages, read from its arguments and written as flags."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate, groupby

from pipesim.errors import shown
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.pattern import HYBRID, read_hybrid
from pipesim.spec import values
from pipesim.spec.document import MAX_CHUNKS

LAYOUT = "pipeline_model_parallel_layout"
_MAX_LAYOUT_LENGTH = 50_000
_SYMBOLS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
_FIRST, _LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
_PER_CHUNK = "num_layers_per_virtual_pipeline_stage"
_PER_RANK = "num_virtual_stages_per_pipeline_rank"


def parse_layout(layout: str) -> tuple[int, ...]:
    """The transformer layers of each stage. Raises ValueError where Megatron would fail."""
    text = layout.replace(",", "").strip("'\"")
    if text.startswith("[["):  # a list of names for each stage, as in Megatron-Bridge
        text = re.sub(r"\w+", lambda name: _SYMBOLS.get(name[0], "?"), text)
        text = re.sub(r"[][\s'\"]", "", re.sub(r"\]\s*\[", "|", text))
    room = _MAX_LAYOUT_LENGTH - len(text)

    def repeated(match: re.Match[str]) -> str:
        nonlocal room
        room -= len(match[1]) * int(match[2][:7])
        return match[1] * int(match[2]) if room >= 0 else ""

    for repeat in (r"\(([^()]+)\)\*([0-9]+)", r"(.)\*([0-9]+)"):
        text = re.sub(repeat, repeated, text) if room >= 0 else ""
    if room < 0:
        raise ValueError(f"expands past {_MAX_LAYOUT_LENGTH:,} symbols; lower its repeat counts")
    if not re.fullmatch(r"E[t|]*+[m|]*+L", text):
        raise ValueError(
            f"{shown(layout)} is not a layout such as 'Ett|(ttt|)*2,tL': E, then the layers t, "
            "any m, and L, with | between stages and no brackets inside brackets"
        )
    return tuple(stage.count("t") for stage in text.split("|"))


def format_layout(counts: Sequence[int], predictions: int = 0) -> str:
    stages = ["t" * count if count < 4 else f"t*{count}" for count in counts]
    stages[0] = "E" + stages[0]
    stages[-1] += "m" * predictions + "L"
    runs = ((stage, len(list(run))) for stage, run in groupby(stages[:-1]))
    parts = [f"{stage}|" * n if n < 3 else f"({stage}|)*{n}," for stage, n in runs]
    return "".join(parts) + stages[-1]


def split_flags(counts: Sequence[int], ranks: int, predictions: int = 0) -> dict[str, object]:
    """The plainest flags for a split, which the oldest versions take too."""
    chunks = len(counts) // ranks
    if len(set(counts)) == 1:
        return {_PER_CHUNK: counts[0]} if chunks > 1 else {}
    if chunks == 1 and len(set(counts[1:-1])) <= 1 and min(counts) > 0:
        ends = {_FIRST: counts[0], _LAST: counts[-1]}
        return {name: n for name, n in ends.items() if ranks == 2 or n != counts[1]}
    return {LAYOUT: format_layout(counts, predictions)}


def noop_layers(arguments: Arguments) -> frozenset[int]:
    """MindSpeed pads a model with layers that do nothing, to make it divide."""

    def read(text: str) -> frozenset[int]:
        return frozenset(values.whole(n, low=0) for n in re.split(r"[,\s]+", text.strip("{}[] ")))

    return arguments.read("noop_layers", read, frozenset())


def read_chunks(arguments: Arguments, layers: int, ranks: int) -> int:
    """`layers` are the real ones. Here and below, a split that Megatron refuses is an error."""
    ways = [name for name in (LAYOUT, _PER_CHUNK, _PER_RANK) if arguments.text(name)]
    if len(ways) > 1:
        raise arguments.error(ways[0], f"cannot go with {arguments.flag(ways[1])}; keep one")
    if stages := len(read_hybrid(arguments).split):
        ways = [HYBRID]
        chunks = _share(arguments, HYBRID, stages, ranks, "stages", "ranks")
    elif ways == [LAYOUT]:
        stages = len(arguments.read(LAYOUT, parse_layout, ()))
        chunks = _share(arguments, LAYOUT, stages, ranks, "stages", "ranks")
    elif ways == [_PER_CHUNK]:
        slots = layers + len(noop_layers(arguments)) + sum(_placeholders(arguments))
        size = arguments.whole(_PER_CHUNK)
        if slots % (ranks * size):
            problem = f"{slots} layers do not make chunks of {size} on {ranks} ranks; change it"
            raise arguments.error(_PER_CHUNK, problem)
        chunks = slots // (ranks * size)
    else:
        logged = arguments.whole("virtual_pipeline_model_parallel_size", 1)
        chunks = arguments.whole(_PER_RANK, logged)
    if chunks > MAX_CHUNKS:
        raise arguments.error((*ways, _PER_RANK)[0], f"gives over {MAX_CHUNKS} chunks; use fewer")
    return chunks


def read_split(arguments: Arguments, layers: int, ranks: int, chunks: int) -> tuple[int, ...]:
    if counts := read_hybrid(arguments).split:
        return counts
    if counts := arguments.read(LAYOUT, parse_layout, ()):
        if sum(counts) != layers:
            raise arguments.error(LAYOUT, f"has {sum(counts)} layers t; the model has {layers}")
        return counts
    idle = noop_layers(arguments)
    embedding, loss = _placeholders(arguments)
    by_rank = _layers_by_rank(arguments, layers + len(idle) + embedding + loss, ranks)
    by_chunk = [_share(arguments, _PER_RANK, n, chunks, "layers", "chunks") for n in by_rank]
    slots = by_chunk * chunks
    slots[0] -= embedding
    slots[-1] -= loss
    spans = (range(end - n, end) for n, end in zip(slots, accumulate(slots), strict=True))
    return tuple(len(set(span) - idle) for span in spans)


def _placeholders(arguments: Arguments) -> tuple[int, int]:
    """Whether the embedding and the loss each take the place of a layer."""
    both = "embedding" in arguments.word("pp_partition_method")  # in Megatron-DeepSpeed
    return (
        both or arguments.switch("account_for_embedding_in_pipeline_split"),
        both or arguments.switch("account_for_loss_in_pipeline_split"),
    )


def _layers_by_rank(arguments: Arguments, layers: int, ranks: int) -> list[int]:
    if listed := arguments.read("num_layer_list", _counts, None):  # in MindSpeed
        if (len(listed), sum(listed)) != (ranks, layers):
            raise arguments.error("num_layer_list", f"must place {layers} layers on {ranks} ranks")
        return listed
    ends = {0: _FIRST, ranks - 1: _LAST}
    fixed = {
        rank: arguments.whole(name, low=0) for rank, name in ends.items() if arguments.text(name)
    }
    named = ends[min(fixed)] if fixed else "num_layers"
    if fixed and any(_placeholders(arguments)):
        raise arguments.error(named, "cannot go with the --account-for flags; keep one kind")
    if arguments.switch("standalone_embedding_stage"):
        fixed[0] = 0
    rest, others = layers - sum(fixed.values()), ranks - len(fixed)
    if rest < 0 or (rest and not others):
        problem = f"the ranks get {layers - rest} layers, not the {layers} in all"
        raise arguments.error(named, problem)
    share = _share(arguments, named, rest, others or 1, "layers", "ranks")
    return [fixed.get(rank, share) for rank in range(ranks)]


def _counts(text: str) -> list[int]:
    return [values.whole(count, low=0) for count in text.strip("[]").split(",")]


def _share(arguments: Arguments, name: str, total: int, parts: int, what: str, among: str) -> int:
    if total % parts:
        raise arguments.error(
            name,
            f"Megatron cannot share {total} {what} equally among {parts} {among}; "
            "change it, or add --set parallel.layers_per_stage=even",
        )
    return total // parts
