"""The layers that mix tokens through a state, each in its parallel form.

That form builds a (tokens × tokens) matrix, which suits the short sequences that numpy can run.
A core is a function of arrays, written with `ops`, whose backward comes from the tape.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from pipesim.model.mixers import DeltaNetSpec, MambaSpec, ShortConvSpec
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.decoder.maker import Maker
from pipesim.nn.functional import arithmetic as m
from pipesim.nn.functional import neural, shapes
from pipesim.nn.layers.containers import SequentialCell
from pipesim.nn.layers.dense import Dense, split_region
from pipesim.nn.parameter import Parameter, normal
from pipesim.nn.tape.graph import Part
from pipesim.nn.tape.recording import recorded
from pipesim.nn.tape.replay import Machine, Replay
from pipesim.runtime.blocks import Block, Branches
from pipesim.runtime.messages.lockstep import run_alone
from pipesim.runtime.precision import Array, Dtype, like, wide
from pipesim.runtime.sequence import recurring

Core = Callable[..., Any]  # of one size, the projected inputs, and the weights by name
_EPSILON = 1e-2  # large, since the norm of a narrow head near zero would magnify rounding


@lru_cache(maxsize=64)
def _recorded(
    core: Core, size: int, names: tuple[str, ...], dtype: Dtype, *sizes: tuple[int, ...]
) -> Part:
    """No core branches on a value, so one recording serves all arrays of these shapes."""

    def function(*arrays: Any) -> Any:
        weights = dict(zip(names, arrays[-len(names) :], strict=True))
        return core(size, *arrays[: -len(names)], **weights)

    return recorded(function, (np.ones(shape, dtype) for shape in sizes))


class _Core(Cell):
    """Saves its inputs and runs again in the backward, as the fused kernels of these layers do."""

    def __init__(self, core: Core, size: int, weights: dict[str, Parameter]) -> None:
        super().__init__()
        self.core, self.size, self.names = core, size, tuple(weights)
        for name, weight in weights.items():
            setattr(self, name, weight)

    def _run(self, inputs: Any) -> tuple[Replay, Any, Any]:
        arrays = [*map(wide, inputs), *(wide(getattr(self, name).data) for name in self.names)]
        part = _recorded(self.core, self.size, self.names, arrays[0].dtype, *map(np.shape, arrays))
        replay = Replay(part, Machine(Builder()))
        return replay, *run_alone(replay.forward(arrays, ()))

    def forward(self, x: Any, /, *_: Any) -> tuple[Array, Any]:
        return like(self._run(x)[1][0], x[0]), x

    def backward_input(self, saved: Any, dy: Array, /) -> tuple[Any, Any]:
        replay, _, kept = self._run(saved)
        gradients = run_alone(replay.backward(kept, (wide(dy),), []))
        return [like(dx, dy) for dx in gradients[: len(saved)]], gradients[len(saved) :]

    def backward_weight(self, pending: Any, /) -> dict[str, Array]:
        return dict(zip(self.names, pending, strict=True))


class _Mixer(Cell):
    def __init__(self, inputs: dict[str, Cell], core: _Core, output: Dense) -> None:
        super().__init__()
        self.inputs, self.core, self.output = SequentialCell(inputs), core, output.split_rows()

    def build(self, builder: Builder) -> Block:
        inside = builder.split()
        core = recurring(builder.site, inside.block(self.core), len(self.inputs))
        projections = Branches(*map(inside.block, self.inputs))
        return split_region(builder, self, projections, core, inside.block(self.output))


def _projections(make: Maker, hidden: int, **widths: int) -> dict[str, Cell]:
    return {
        n: make.dense(hidden, width, False, "qkv").split_columns() for n, width in widths.items()
    }


def _taps(make: Maker, taps: int, **widths: int) -> dict[str, Parameter]:
    init = normal(taps**-0.5)
    return {f"{n}_taps": make.vector((width, taps), init, True) for n, width in widths.items()}


def _convolved(x: Any, taps: Any) -> Any:
    """Each channel on its own, over the token and those before it."""
    length, count = x.shape[1], taps.shape[1]
    padded = shapes.pad(x, [0, 0, count - 1, 0])
    return sum(padded[:, n : n + length] * taps[:, n] for n in range(count))


def _by_head(x: Any, width: int, heads: int = 0) -> Any:
    """To (batch, head, token, width). With more `heads` than it has, neighbours share one."""
    x = x.reshape(*x.shape[:2], -1, width).swapaxes(1, 2)
    return shapes.repeat_interleave(x, heads // x.shape[1], 1) if heads else x


def _decays(rates: Any) -> Any:
    """From (batch, head, token, channel) to the share of token j that is left at token i ≥ j."""
    total, is_causal = m.cumsum(rates, 2), np.tri(rates.shape[2])[..., None].astype(rates.dtype)
    return m.exp((total[:, :, None] - total[:, :, :, None]) * is_causal) * is_causal


def _normed(x: Any, reduce: Callable[..., Any] = m.mean) -> Any:
    return x * m.rsqrt(reduce(x * x, -1, True) + _EPSILON)


def _mamba(state: int, gate: Any, x: Any, b: Any, c: Any, step: Any, **w: Any) -> Any:
    """Dao and Gu, arXiv:2405.21060, section 6."""
    heads, groups = step.shape[2], b.shape[2] // state
    x, b, c = (
        neural.silu(_convolved(array, w[f"{name}_taps"]) + w[f"{name}_bias"])
        for name, array in (("x", x), ("b", b), ("c", c))
    )
    x, b, c = _by_head(x, x.shape[2] // heads), *(_by_head(a, state, heads) for a in (b, c))
    step = _by_head(neural.softplus(step + w["step_bias"]), 1)
    scores = (c @ b.mT) * _decays(step * m.exp(w["log_rate"])[:, None, None])[..., 0]
    y = scores @ (x * step) + x * w["skip"][:, None, None]
    y = y.swapaxes(1, 2).reshape(gate.shape) * neural.silu(gate)
    if "gamma" not in w:
        return y
    return _normed(y.reshape(*y.shape[:2], groups, -1)).reshape(y.shape) * w["gamma"]


def mamba(part: MambaSpec, make: Maker) -> Cell:
    convolved = {"x": part.inner, "b": part.groups * part.state, "c": part.groups * part.state}
    vectors = {f"{name}_bias": width for name, width in convolved.items()}
    vectors |= dict.fromkeys(("step_bias", "log_rate", "skip"), part.heads)
    weights = {name: make.vector(size, normal(0.1), True) for name, size in vectors.items()}
    weights |= {"gamma": make.vector(part.inner, "ones", True)} if part.norm else {}
    return _Mixer(
        _projections(make, part.hidden, gate=part.inner, **convolved, step=part.heads),
        _Core(_mamba, part.state, weights | _taps(make, part.conv_taps, **convolved)),
        make.dense(part.inner, part.hidden, False, "proj"),
    )


def _delta_rule(
    width: int, q: Any, k: Any, v: Any, beta: Any, rate: Any, gate: Any, **w: Any
) -> Any:
    """Yang et al., arXiv:2412.06464. What each token writes solves a triangular system."""
    heads, length = beta.shape[2], beta.shape[1]
    q, k, v = (
        neural.silu(_convolved(array, w[f"{name}_taps"]))
        for name, array in (("q", q), ("k", k), ("v", v))
    )
    q, k = (_normed(_by_head(array, width, heads), m.sum) for array in (q, k))
    v, beta = _by_head(v, v.shape[2] // heads), _by_head(neural.sigmoid(beta), 1)
    rate = _by_head(neural.softplus(rate + w["rate_bias"]), rate.shape[2] // heads)
    left = _decays(rate * m.exp(w["log_rate"])[:, None, None]) * k[:, :, None]
    reads, erases = (m.sum(left * array[:, :, :, None], -1) for array in (q, k))
    writes = m.solve(m.tril(erases * beta, -1) + np.eye(length, dtype=v.dtype), v * beta)
    y = _normed(reads @ writes * width**-0.5) * w["gamma"]
    return y.swapaxes(1, 2).reshape(gate.shape) * neural.silu(gate)


def delta_net(part: DeltaNetSpec, make: Maker) -> Cell:
    keys, heads, hidden = part.key_heads * part.key_dim, part.value_heads, part.hidden
    convolved = {"q": keys, "k": keys, "v": part.inner}
    gates = {"rate": heads * (part.key_dim if part.channel_decay else 1), "gate": part.inner}
    inputs = _projections(make, hidden, **convolved, beta=heads, **gates)
    for name, width in gates.items() if part.channel_decay else ():
        widen = make.dense(part.value_dim, width).split_columns()
        inputs[name] = SequentialCell([make.dense(hidden, part.value_dim), widen])
    weights = {
        "log_rate": make.vector(heads, normal(0.1), True),
        "rate_bias": make.vector(gates["rate"], normal(0.1), True),
        "gamma": make.vector(part.value_dim, "ones", False),
    }
    core = _Core(_delta_rule, part.key_dim, weights | _taps(make, part.conv_taps, **convolved))
    return _Mixer(inputs, core, make.dense(part.inner, hidden, False, "proj"))


def _gated_convolution(_: int, before: Any, after: Any, x: Any, x_taps: Any) -> Any:
    return after * _convolved(before * x, x_taps)


def short_convolution(part: ShortConvSpec, make: Maker) -> Cell:
    hidden = part.hidden
    return _Mixer(
        _projections(make, hidden, before=hidden, after=hidden, x=hidden),
        _Core(_gated_convolution, 0, _taps(make, part.taps, x=hidden)),
        make.dense(hidden, hidden, False, "proj"),
    )
