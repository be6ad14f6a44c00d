"""A model as a list of layers. Two layers are of one kind exactly if they are equal."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from pipesim.model.parts import EmbeddingSpec, HeadSpec, NormSpec, Part


@dataclass(frozen=True)
class LayerSpec:
    parts: tuple[Part, ...]  # residual branches in order: usually a mixer, then an MLP or experts
    norm: NormSpec
    norms: int

    @property
    def parameters(self) -> int:
        return sum(part.parameters for part in self.parts) + self.norms * self.norm.parameters


@dataclass(frozen=True, eq=False)
class ModelSpec:
    embedding: EmbeddingSpec  # on the first stage
    layers: tuple[LayerSpec, ...]  # what `layers_per_stage` counts
    head: HeadSpec  # on the last stage

    @cached_property
    def kinds(self) -> tuple[LayerSpec, ...]:
        """The distinct layers, in order of first use."""
        return tuple(dict.fromkeys(self.layers))

    @cached_property
    def kind_of_layer(self) -> bytes:
        return bytes(map(self.kinds.index, self.layers))

    @cached_property
    def parameters(self) -> int:
        layers = sum(layer.parameters for layer in self.layers)
        return self.embedding.parameters + layers + self.head.parameters

    @property
    def routed_parameters(self) -> int:
        return sum(part.routed_parameters for layer in self.layers for part in layer.parts)
