"""Makes the matrices, adapters and norms that all parts of a transformer have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pipesim.model.parts import NormSpec
from pipesim.nn.cell import Cell
from pipesim.nn.layers.activations import Activation, activation_of
from pipesim.nn.layers.dense import Dense, LayerNorm, RMSNorm, rows
from pipesim.nn.parameter import Init, Parameter, normal
from pipesim.runtime.precision import Array, Dtype, matmul
from pipesim.spec.techniques import Lora, LoraTarget

ADAPTERS = ("lora_a", "lora_b")


class Adapted(Dense):
    """LoRA (Hu et al., arXiv:2106.09685): adds x @ lora_a.T @ lora_b.T to a frozen product.

    `lora_b` does not start at zero, as it does in fine-tuning, so that `lora_a` has a gradient.
    """

    def __init__(self, inputs: int, outputs: int, has_bias: bool, rank: int, dtype: Dtype) -> None:
        super().__init__(inputs, outputs, normal(inputs**-0.5), "zeros", has_bias, dtype=dtype)
        self.lora_a = Parameter(normal(inputs**-0.5), shape=(rank, inputs), dtype=dtype)
        self.lora_b = Parameter(normal(0.1 * rank**-0.5), shape=(outputs, rank), dtype=dtype)

    def _split_weight(self, axis: int) -> None:
        super()._split_weight(axis)
        (self.lora_b, self.lora_a)[axis].split_axis = axis

    def forward(self, x: Array, /, *_: Any) -> tuple[Array, Any]:
        low = matmul(x, self.lora_a.data.T)
        return super().forward(x)[0] + matmul(low, self.lora_b.data.T), (x, low)

    def backward_input(self, saved: Any, dy: Array, /) -> tuple[Array, Any]:
        d_low = matmul(dy, self.lora_b.data)
        return matmul(dy, self.weight.data) + matmul(d_low, self.lora_a.data), (*saved, d_low, dy)

    def backward_weight(self, pending: Any, /) -> dict[str, Array]:
        x, low, d_low, dy = map(rows, pending)
        return {"lora_a": matmul(d_low.T, x), "lora_b": matmul(dy.T, low)}


@dataclass(frozen=True)
class Maker:
    dtype: Dtype
    norm_eps: float
    activation_name: str
    frequencies: tuple[float, ...]  # of rotary positions
    lora: Lora | None
    dropout: float  # on the output of each residual branch
    balancing_loss: float  # its weight, for each layer of experts

    def activation(self) -> Activation:
        return activation_of(self.activation_name)

    def dense(
        self, inputs: int, outputs: int, has_bias: bool = False, role: LoraTarget | None = None
    ) -> Dense:
        if self.lora and role in self.lora.targets:
            return Adapted(inputs, outputs, has_bias, self.lora.rank, self.dtype)
        return Dense(inputs, outputs, normal(inputs**-0.5), "zeros", has_bias, dtype=self.dtype)

    def vector(self, shape: int | tuple[int, ...], init: Init, split: bool) -> Parameter:
        """With `split`, tensor parallelism divides its first axis."""
        shape = (shape,) if isinstance(shape, int) else shape
        parameter = Parameter(init, shape=shape, dtype=self.dtype)
        parameter.split_axis = 0 if split else None
        return parameter

    def norm(self, norm: NormSpec) -> Cell:
        kind = LayerNorm if norm.bias else RMSNorm
        return kind(norm.hidden, epsilon=self.norm_eps, dtype=self.dtype)

    def inner_norm(self, width: int) -> Cell:
        return RMSNorm(width, epsilon=self.norm_eps, dtype=self.dtype)
