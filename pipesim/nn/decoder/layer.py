"""A decoder layer: residual branches, each with its norm, round the parts that its spec lists."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pipesim.errors import InputError
from pipesim.model import mixers, parts
from pipesim.model.layers import LayerSpec
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.decoder.attention import GroupedQueryAttention, MultiLatentAttention
from pipesim.nn.decoder.feed_forward import MLP, MixtureOfExperts
from pipesim.nn.decoder.maker import Maker
from pipesim.nn.decoder.mixers import delta_net, mamba, short_convolution
from pipesim.nn.layers.dropout import Dropout
from pipesim.runtime.blocks import Block, Chain, Skip, Sum
from pipesim.runtime.sequence import AtPositions

# For each kind of part: its name in the layer, and its cell.
CELLS: dict[type[parts.Part], tuple[str, Callable[[Any, Maker], Cell]]] = {
    parts.AttentionSpec: ("attention", GroupedQueryAttention),
    parts.LatentAttentionSpec: ("attention", MultiLatentAttention),
    mixers.MambaSpec: ("mixer", mamba),
    mixers.DeltaNetSpec: ("mixer", delta_net),
    mixers.ShortConvSpec: ("mixer", short_convolution),
    parts.MlpSpec: ("mlp", MLP),
    parts.MoeSpec: ("mlp", MixtureOfExperts),
}


def lacking(layers: Iterable[LayerSpec]) -> tuple[str, ...]:
    """What these layers have and no cell computes."""
    found: dict[str, object] = {}
    for part in (part for layer in layers for part in layer.parts):
        mlp = getattr(part, "expert", part)
        features = {
            part.title: type(part) not in CELLS,
            "sparse attention": getattr(part, "picked", None),
            "a norm across heads": getattr(part, "norm_across_heads", False),
            "shared keys and values": getattr(part, "keys", "own") != "own",
            "a learned activation": getattr(mlp, "activation_parameters", 0),
        }
        found |= {name: is_used for name, is_used in features.items() if is_used}
    return tuple(found)


class Branch(Cell):
    """Adds to its input what each of `paths` makes of the normed input. The cells are a layer's."""

    def __init__(self, norm: Cell, paths: list[list[Cell]], dropout: Dropout | None) -> None:
        super().__init__(auto_prefix=False)
        self.norm, self.paths, self.dropout = norm, paths, dropout
        cells = (cell for path in paths for cell in path)
        vars(self).update({str(number): cell for number, cell in enumerate(cells)})

    def build(self, builder: Builder) -> Block:
        blocks = [builder.block(self.norm)]
        paths = [builder.chain(*path) for path in self.paths]
        blocks.append(Sum(*paths) if len(paths) > 1 else paths[0])
        if self.dropout:  # whose mask is then that of the whole sequence, however it is cut
            masking = builder.block(self.dropout)
            blocks.append(AtPositions(builder.site, masking, self.norm.sequence_parallel))
        return Skip(Chain(*blocks))


class DecoderLayer(Cell):
    """With fewer norms than parts, the first run side by side; more norms follow them (Gemma)."""

    def __init__(self, layer: LayerSpec, make: Maker) -> None:
        super().__init__(auto_prefix=False)  # the transformer names all parameters, once
        spare = layer.norms - len(layer.parts)
        if spare > len(layer.parts):
            problem = f"a layer has places for {2 * len(layer.parts)}, not {layer.norms}"
            raise InputError(problem, key="norms_per_layer")
        branches: list[tuple[Cell, list[list[Cell]], Dropout | None]] = []
        for number, part in enumerate(layer.parts):
            name, cell_of = CELLS[type(part)]
            name += str(number) * hasattr(self, name)
            if number == 0 or number > -spare:
                norm = self._add(f"{name}_norm", make.norm(layer.norm))
                dropout = self._add(f"{name}_dropout", make.dropout and Dropout(p=make.dropout))
                branches.append((norm, [], dropout or None))
            path = [self._add(name, cell_of(part, make))]
            if number < spare:
                path.append(self._add(f"{name}_output_norm", make.norm(layer.norm)))
            branches[-1][1].append(path)
        self.branches = [Branch(*branch) for branch in branches]

    def _add(self, name: str, cell: Any) -> Any:
        setattr(self, name, cell)
        return cell

    def chain(self) -> Sequence[Cell]:
        return self.branches
