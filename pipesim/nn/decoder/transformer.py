"""The decoder-only transformer that a scenario's `model` describes, with real arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pipesim.errors import InputError
from pipesim.model import parts
from pipesim.model.layers import LayerSpec
from pipesim.nn import checks
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.decoder.attention import AttentionCore, GroupedQueryAttention, MultiLatentAttention
from pipesim.nn.decoder.feed_forward import MLP, MixtureOfExperts
from pipesim.nn.layers.activations import activation_of
from pipesim.nn.layers.containers import SequentialCell
from pipesim.nn.layers.dense import Dense, LayerNorm, RMSNorm
from pipesim.nn.layers.embedding import TokenEmbedding
from pipesim.nn.layers.losses import CrossEntropyLoss, SplitCrossEntropy
from pipesim.nn.parameter import Parameter, normal
from pipesim.runtime.blocks import Block, Chain, Skip, Sum
from pipesim.runtime.precision import float_dtype
from pipesim.runtime.tensor_parallel import Enter, GatherColumns
from pipesim.spec.model import Model


class _Maker:
    """Makes the cells that all layers have in common."""

    def __init__(
        self, dtype: DTypeLike, norm_eps: float, activation: str, frequencies: tuple[float, ...]
    ) -> None:
        self.dtype, self.norm_eps, self.frequencies = float_dtype(dtype), norm_eps, frequencies
        self.activation = partial(activation_of, activation)

    def dense(self, inputs: int, outputs: int, has_bias: bool) -> Dense:
        return Dense(inputs, outputs, normal(inputs**-0.5), "zeros", has_bias, dtype=self.dtype)

    def norm(self, norm: parts.NormSpec) -> Cell:
        kind = LayerNorm if norm.bias else RMSNorm
        return kind(norm.hidden, epsilon=self.norm_eps, dtype=self.dtype)

    def inner_norm(self, width: int) -> Cell:
        return RMSNorm(width, epsilon=self.norm_eps, dtype=self.dtype)

    def attention(self, part: parts.AttentionSpec) -> Cell:
        core = AttentionCore(part.head_dim, self.frequencies, part.window)
        return GroupedQueryAttention(part, core, self.dense, self.inner_norm)

    def latent_attention(self, part: parts.LatentAttentionSpec) -> Cell:
        core = AttentionCore(part.head_dim + part.rope_dim, self.frequencies, part.window)
        return MultiLatentAttention(part, core, self.dense, self.inner_norm)


CELLS: dict[type[parts.Part], Callable[[_Maker, Any], Cell]] = {
    parts.AttentionSpec: _Maker.attention,
    parts.LatentAttentionSpec: _Maker.latent_attention,
    parts.MlpSpec: lambda make, part: MLP(part, make.activation(), make.dense),
    parts.MoeSpec: lambda make, part: MixtureOfExperts(part, make.activation(), make.dense),
}


class DecoderLayer(Cell):
    """With one norm, attention and MLP run side by side; a third and fourth follow them (Gemma)."""

    def __init__(self, make: _Maker, layer: LayerSpec) -> None:
        super().__init__(auto_prefix=False)  # the transformer names all parameters, once
        norms, norm = layer.norms, partial(make.norm, layer.norm)
        if norms > 4:
            raise InputError(f"a layer has places for 4, not {norms}", key="norms_per_layer")
        mixer, mlp = (CELLS[type(part)](make, part) for part in layer.parts)
        self.attention_norm = norm()
        self.attention: Any = mixer
        self.attention_output_norm = norm() if norms >= 3 else None
        self.mlp_norm = norm() if norms >= 2 else None
        self.mlp = mlp
        self.mlp_output_norm = norm() if norms == 4 else None

    def build(self, builder: Builder) -> Block:
        norm = builder.block(self.attention_norm)
        attention = builder.chain(self.attention, self.attention_output_norm)
        mlp = builder.chain(self.mlp_norm, self.mlp, self.mlp_output_norm)
        if self.mlp_norm is None:
            return Skip(Chain(norm, Sum(attention, mlp)))
        return Chain(Skip(Chain(norm, attention)), Skip(mlp))


class OutputHead(Dense):
    """Split by vocabulary. Cross-entropy takes the logits as they are; all else gathers them."""

    def _own_logits(self, builder: Builder) -> Block:
        product = builder.split().leaf(self)
        return Enter(builder.group, self.sequence_parallel, product, self.regather_inputs)

    def build(self, builder: Builder) -> Block:
        if self.tp == 1:
            return builder.leaf(self)
        return Chain(self._own_logits(builder), GatherColumns(builder.group, self.out_channels))

    def build_with(self, following: Cell, builder: Builder) -> Block | None:
        if self.tp == 1 or type(following) is not CrossEntropyLoss:
            return None
        loss = SplitCrossEntropy(following, builder.group, self.out_channels)
        return Chain(self._own_logits(builder), loss)


class Transformer(Cell):
    """Maps token ids (batch, tokens) to logits. `model` is a preset's name or a mapping.

    `weights` gives each parameter's value by name, and is asked when the value is first needed.
    With `regather_inputs`, sequence parallelism saves no gathered input, as in Megatron.
    """

    def __init__(
        self,
        model: Model | str | Mapping[str, Any],
        *,
        dtype: DTypeLike = np.float32,
        tp: int = 1,
        sequence_parallel: bool = False,
        regather_inputs: bool = False,
        seed: int = 0,
        weights: Mapping[str, ArrayLike] | Callable[[str], ArrayLike] | None = None,
        rope_theta: float = 10_000.0,
        rope_frequencies: ArrayLike | None = None,
        norm_eps: float = 1e-5,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        self.model = model = model if isinstance(model, Model) else Model.parse(model)
        _check_tp(model, checks.whole(tp, "tp"))
        spec, activation = model.spec, activation or ("gelu", "silu")[model.gated_mlp]
        make = _Maker(
            dtype, norm_eps, activation, _frequencies(model, rope_theta, rope_frequencies)
        )
        table = normal(model.hidden**-0.5)
        tokens = Parameter(table, shape=(model.vocab, model.hidden), dtype=make.dtype)
        self.embedding = TokenEmbedding(tokens, model.learned_positions)
        self.embedding_norm = spec.embedding.norm and make.norm(spec.embedding.norm)
        self.layers: Any = SequentialCell([DecoderLayer(make, layer) for layer in spec.layers])
        self.norm = make.norm(spec.head.norm)
        head = self.embedding.weight if model.tied_embeddings else table
        self.head = OutputHead(model.hidden, model.vocab, head, has_bias=False, dtype=make.dtype)
        self.embedding.weight.split_axis = self.head.weight.split_axis = 0
        for _, cell in self.cells_and_names() if tp > 1 else ():
            cell.tp, cell.sequence_parallel = tp, sequence_parallel
            cell.regather_inputs = regather_inputs and sequence_parallel
        for parameter in self.get_parameters() if seed or weights is not None else ():
            parameter.seed = seed
            if weights is not None:
                parameter.read_from(_reader(weights, parameter))

    def chain(self) -> Sequence[Cell]:
        cells = (self.embedding, self.embedding_norm, self.layers, self.norm, self.head)
        return [cell for cell in cells if cell is not None]

    def place(self, layers_per_stage: Sequence[int]) -> Self:
        """Give each stage its count of layers. The embedding joins the first, the head the last."""
        counts = [checks.whole(count, "layers_per_stage", low=0) for count in layers_per_stage]
        if sum(counts) != self.model.layers:
            problem = f"places {sum(counts)} layers; the counts must add up to {self.model.layers}"
            raise InputError(problem, key="layers_per_stage")
        stages = np.repeat(np.arange(len(counts)), counts)
        for layer, stage in zip(self.layers, stages, strict=True):
            layer.pipeline_stage = stage
        self.embedding.pipeline_stage = 0
        self.norm.pipeline_stage = self.head.pipeline_stage = len(counts) - 1
        return self


def _reader(weights: Any, parameter: Parameter) -> Callable[[], ArrayLike]:
    name = parameter.name  # as it is now: a cell that holds the transformer renames it
    return lambda: weights(name) if callable(weights) else weights[name]


def _check_tp(model: Model, tp: int) -> None:
    heads = model.divisible_heads
    if heads % tp:
        raise InputError(f"{tp} does not divide the {heads} key-value heads; use {heads}", key="tp")
    if tp > (narrowest := min(model.vocab, model.ffn_hidden, model.expert_ffn_hidden)):
        raise InputError(f"{tp} is more than a layer's {narrowest} columns; use 1", key="tp")


def _frequencies(model: Model, theta: float, given: ArrayLike | None) -> tuple[float, ...]:
    if model.learned_positions:
        return ()
    pairs = (model.latent_attention.rope_dim if model.latent_attention else model.head_dim) // 2
    if given is None:
        given = checks.number(theta, "rope_theta", positive=True) ** -(np.arange(pairs) / pairs)
    if np.ndim(given) != 1 or np.size(given) > pairs:
        raise InputError(f"must list at most {pairs}, one for each pair", key="rope_frequencies")
    return tuple(np.asarray(given, np.float64).tolist())
