"""A model as a list of layers. Two layers are of one kind exactly if they are equal."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from pipesim.model.parts import EmbeddingSpec, HeadSpec, NormSpec, Part


@dataclass(frozen=True)
class LayerSpec:
    parts: tuple[Part, ...]  # residual branches in order: usually a mixer, then an MLP or experts
    norm: NormSpec
    norms: int
    frozen: bool = False  # one of the first layers that are not trained and have no adapters

    @property
    def parameters(self) -> int:
        return sum(part.parameters for part in self.parts) + self.norms * self.norm.parameters


@dataclass(frozen=True, eq=False)
class ModelSpec:
    embedding: EmbeddingSpec  # on the first stage
    layers: tuple[LayerSpec, ...]  # what `layers_per_stage` counts
    head: HeadSpec  # on the last stage
    predictions: tuple[LayerSpec, ...] = ()  # on the last stage too, each followed by the head
    predictions_tied: bool = False  # all of them have the weights of the first
    streams: int = 1  # hidden states that pass from layer to layer

    @cached_property
    def kinds(self) -> tuple[LayerSpec, ...]:
        """The distinct layers, in order of first use."""
        return tuple(dict.fromkeys(self.layers))

    @cached_property
    def kind_of_layer(self) -> bytes:
        return bytes(map(self.kinds.index, self.layers))

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The distinct parts of its layers, the prediction layers among them."""
        layers = self.kinds + self.predictions
        return tuple(dict.fromkeys(part for layer in layers for part in layer.parts))

    @property
    def weighted_layers(self) -> tuple[LayerSpec, ...]:
        """Those with weights of their own."""
        return self.layers + self.predictions[: 1 if self.predictions_tied else None]

    @cached_property
    def parameters(self) -> int:
        layers = sum(layer.parameters for layer in self.weighted_layers)
        return self.embedding.parameters + layers + self.head.parameters

    @cached_property
    def routed_parameters(self) -> int:
        return sum(part.routed_parameters for one in self.weighted_layers for part in one.parts)

    @cached_property
    def divisible_heads(self) -> int:
        return math.gcd(*(part.divisible_heads for part in self.parts))


@lru_cache(maxsize=256)
def with_frozen(spec: ModelSpec, count: int) -> ModelSpec:
    frozen = tuple(replace(layer, frozen=True) for layer in spec.layers[:count])
    return replace(spec, layers=frozen + spec.layers[count:]) if count else spec
