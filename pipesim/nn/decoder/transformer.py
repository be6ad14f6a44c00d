"""The decoder-only transformer that a scenario's `model` describes, with real arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pipesim.errors import InputError
from pipesim.model.layers import ModelSpec
from pipesim.nn import checks
from pipesim.nn.cell import Cell
from pipesim.nn.decoder import ends
from pipesim.nn.decoder.layer import DecoderLayer, lacking
from pipesim.nn.decoder.maker import ADAPTERS, Maker
from pipesim.nn.layers.containers import SequentialCell
from pipesim.nn.parameter import Parameter, normal
from pipesim.runtime.devices import Mesh
from pipesim.runtime.precision import float_dtype
from pipesim.spec.model import Model
from pipesim.spec.techniques import ContextKind, Lora


def not_computed(spec: ModelSpec) -> tuple[str, ...]:
    """What the model has and `Transformer` cannot compute."""
    return lacking((*spec.kinds, *map(ends.inner_layer, spec.predictions)))


class Transformer(Cell):
    """Maps token ids (batch, tokens) to logits. `model` is a preset's name or a mapping.

    `weights` gives each parameter's value by name, and is asked when the value is first needed.
    With `regather_inputs`, sequence parallelism saves no gathered input, as in Megatron. `pieces`
    are the relative lengths into which a schedule splits a sequence. `dropout` is a probability,
    and `balancing_loss` a weight. The other parallel and tuning options are a scenario's keys.
    """

    def __init__(
        self,
        model: Model | str | Mapping[str, Any],
        *,
        dtype: DTypeLike = np.float32,
        tp: int = 1,
        sequence_parallel: bool = False,
        regather_inputs: bool = False,
        cp: int = 1,
        cp_kind: str = "ring",
        ep: int = 1,
        etp: int | None = None,
        vocab_parallel: bool = False,
        pieces: Sequence[int] = (),
        lora: Lora | Mapping[str, Any] | None = None,
        frozen_layers: int = 0,
        dropout: float = 0.0,
        balancing_loss: float = 0.0,
        seed: int = 0,
        weights: Mapping[str, ArrayLike] | Callable[[str], ArrayLike] | None = None,
        rope_theta: float = 10_000.0,
        rope_frequencies: ArrayLike | None = None,
        norm_eps: float = 1e-5,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        self.model = model = model if isinstance(model, Model) else Model.parse(model)
        self.cp_kind = checks.choice(cp_kind, "cp_kind", get_args(ContextKind))
        self.mesh = Mesh(
            checks.whole(cp, "cp"),
            cp_kind != "ring",
            checks.whole(ep, "ep"),
            None if etp is None else checks.whole(etp, "etp"),
            checks.flag(vocab_parallel, "vocab_parallel"),
            tuple(checks.whole(length, "pieces") for length in pieces),
        )
        _check(model, checks.whole(tp, "tp"), self.mesh)
        self.lora = lora if lora is None or isinstance(lora, Lora) else Lora.parse(lora)
        self.frozen_layers = checks.whole(frozen_layers, "frozen_layers", low=0)
        self._add_cells(
            Maker(
                float_dtype(dtype),
                norm_eps,
                activation or ("gelu", "silu")[model.gated_mlp],
                _frequencies(model, rope_theta, rope_frequencies),
                self.lora,
                checks.number(dropout, "dropout", below=1),
                checks.number(balancing_loss, "balancing_loss"),
            )
        )
        for _, cell in self.cells_and_names() if tp > 1 else ():
            cell.tp, cell.sequence_parallel = tp, sequence_parallel
            cell.regather_inputs = regather_inputs and sequence_parallel
        for parameter in self.get_parameters() if seed or self.lora or weights is not None else ():
            parameter.seed = seed
            if not parameter.name.endswith(ADAPTERS):
                parameter.requires_grad &= not self.lora
                if weights is not None:
                    parameter.read_from(_reader(weights, parameter))

    def _add_cells(self, make: Maker) -> None:
        model, spec, frozen = self.model, self.model.spec, self.frozen_layers
        assert spec.head.norm
        table, bare = normal(model.hidden**-0.5), replace(make, lora=None)
        tokens = make.vector((model.vocab, model.hidden), table, split=True)
        self.embedding = ends.InputEmbedding(tokens, model.learned_positions)
        self.embedding_norm = spec.embedding.norm and make.norm(spec.embedding.norm)
        layers = [
            DecoderLayer(one, bare if n < frozen else make) for n, one in enumerate(spec.layers)
        ]
        self.layers: Any = SequentialCell(layers)
        self.norm = make.norm(spec.head.norm)
        head = self.embedding.weight if model.tied_embeddings else table
        self.head = ends.OutputHead(model.hidden, model.vocab, head, None, False, dtype=make.dtype)
        self.head.weight.split_axis = 0
        own = spec.weighted_layers[model.layers :]
        self.predictions = SequentialCell([ends.Prediction(layer, make) for layer in own])
        depths: Any = [self.predictions[depth % len(own)] for depth in range(model.mtp_layers)]
        self._heads = [ends.PredictingHead(self.embedding, self.head, depths) if own else self.head]
        self.on_every_stage = [
            ends.VocabularyShare(self.embedding, self.head)
        ] * self.mesh.vocabulary
        for cell in (self.embedding, self.embedding_norm, *layers[:frozen]) if frozen else ():
            for parameter in cell.get_parameters() if cell else ():
                parameter.requires_grad = False

    def chain(self) -> Sequence[Cell]:
        cells: Any = (self.embedding, self.embedding_norm, self.layers, self.norm, *self._heads)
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
    if not (callable(weights) or name in weights):
        raise ValueError(f"weights has no {name}; add it, under the name in trainable_params()")
    return lambda: weights(name) if callable(weights) else weights[name]


def _check(model: Model, tp: int, mesh: Mesh) -> None:
    if missing := not_computed(model.spec):
        problem = f"{', '.join(missing)} can be simulated but not executed; choose another model"
        raise InputError(problem, key="model")
    heads = model.divisible_heads
    if heads % tp:
        raise InputError(f"{tp} does not divide the {heads} key-value heads; use {heads}", key="tp")
    if mesh.trades_heads and heads % (tp * mesh.cp):
        problem = f"tp × cp = {tp * mesh.cp} does not divide the {heads} key-value heads; use ring"
        raise InputError(problem, key="cp_kind")
    narrowest = min(model.vocab, model.ffn_hidden, model.expert_ffn_hidden)
    for key, size in (("tp", tp), ("etp", mesh.etp or 1)):
        if size > narrowest:
            raise InputError(f"{size} is more than a layer's {narrowest} columns; use 1", key=key)
    if (model.experts or 1) % mesh.ep:
        raise InputError(f"{mesh.ep} does not divide the {model.experts} experts; use 1", key="ep")
    if mesh.vocabulary and model.mtp_layers:
        raise InputError("cannot be executed with mtp_layers; remove one", key="vocab_parallel")


def _frequencies(model: Model, theta: float, given: ArrayLike | None) -> tuple[float, ...]:
    if model.learned_positions:
        return ()
    pairs = (model.latent_attention.rope_dim if model.latent_attention else model.head_dim) // 2
    if given is None:
        given = checks.number(theta, "rope_theta", positive=True) ** -(np.arange(pairs) / pairs)
    if np.ndim(given) != 1 or np.size(given) > pairs:
        raise InputError(f"must list at most {pairs}, one for each pair", key="rope_frequencies")
    return tuple(np.asarray(given, np.float64).tolist())
