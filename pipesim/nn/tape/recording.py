"""Runs operations on real numbers, so that Python's control flow sees them, and notes each one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from pipesim.nn.builder import Builder
from pipesim.nn.parameter import Parameter
from pipesim.nn.tape.graph import Fused, Load, Node, Part, Read, Value, whole_part
from pipesim.nn.tape.replay import Machine
from pipesim.nn.tape.rule import Rule
from pipesim.nn.tensor import RECORDING, Operand, Tensor, as_tensor, leaves, mapped
from pipesim.runtime.messages.lockstep import run_alone
from pipesim.runtime.precision import Array, Dtype, is_float, wide_dtype
from pipesim.runtime.weights import Weight, WeightSpec

T = TypeVar("T")
COMPUTE_DTYPE: ContextVar[Dtype | None] = ContextVar("compute_dtype", default=None)  # `to_float`'s
CAST = Rule(lambda a, dtype: np.asarray(a).astype(dtype), lambda g: g, exact=True)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@Tensor.register
class Traced(Operand):
    """A Tensor in a recording. It is no numpy array, so that numpy cannot drop its gradient."""

    is_view = False

    def __init__(self, array: Array, value: Value, recording: Recording) -> None:
        self.array, self.value, self.recording = array, value, recording
        self.shape, self.dtype = array.shape, array.dtype

    def asnumpy(self) -> Array:
        """A copy, through which no gradient passes."""
        if not self.value.is_known:
            raise ValueError(
                "Python cannot read this value, which depends on the weights of another process; "
                "branch with ops.where instead"
            )
        return np.array(self.array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.value.needs_gradient and self.recording is RECORDING.get():
            raise TypeError(
                "numpy would drop this Tensor's gradient; use pipesim.nn.ops, or asnumpy() if none "
                "is wanted"
            )
        return np.asarray(self.asnumpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.asnumpy())

    def __float__(self) -> float:
        return float(self.asnumpy().item())

    def __repr__(self) -> str:
        return repr(as_tensor(self.asnumpy()))


class Scout(Builder):
    """A lone device with whole weights. Those that another process has are stood in for."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[Parameter, Weight] = {}
        self.elsewhere: set[Parameter] = set()

    def weight(self, parameter: Parameter, layer: Any) -> Weight:
        if parameter not in self.weights:
            dtypes = layer.compute_dtype or parameter.dtype, wide_dtype(parameter.dtype)
            spec = WeightSpec(parameter.name, parameter.shape, parameter.dtype, *dtypes)
            weight = self.weights[parameter] = Weight.alone(spec)
            try:
                weight.store(parameter.peek())
            except RuntimeError:
                weight.store(np.ones(parameter.shape, parameter.dtype))
                self.elsewhere.add(parameter)
        return self.weights[parameter]


class Recording:
    def __init__(
        self, machine: Machine, trained: Collection[Parameter], staged: bool = False
    ) -> None:
        self.machine, self.trained, self.staged = machine, trained, staged
        self.nodes: list[Node] = []
        self.label, self.visits = 0, list[int]()  # `pipeline_stage`: now, and so far
        self.region: object = None
        self.wrappers: Any = None  # makes a cell of a pipeline that the function calls, if it may
        self._dropouts = 0
        self._reads: dict[Read, Traced] = {}

    def enter(self, array: Array, needs_gradient: bool) -> Traced:
        """A value that no node makes."""
        value = Value(array.shape, array.dtype, needs_gradient and is_float(array.dtype))
        return Traced(array, value, self)

    def load(self, array: Array) -> Traced:
        traced = self.enter(array, needs_gradient=False)
        self.nodes.append(Node(Load(array), (), {}, traced.value))
        return traced

    def read(self, parameter: Parameter) -> Any:
        if not (parameter in self.trained or parameter.requires_grad):
            return as_tensor(_value_of(parameter))  # it may be assigned to before a device's turn
        if (read := Read(parameter, COMPUTE_DTYPE.get())) not in self._reads:
            array, is_trained = self.machine.read(read), parameter in self.trained
            value = Value(array.shape, array.dtype, is_trained, True, self._knows([parameter]))
            self.nodes.append(Node(read, (), {}, value))
            self._reads[read] = Traced(array, value, self)
        return self._reads[read]

    def apply(self, rule: Rule, operands: list[Any], options: Mapping[str, Any]) -> Traced:
        y = rule.evaluate(list(map(_array_of, operands)), options)
        value = Value(y.shape, y.dtype, needs_gradient=False, of_weights=True)
        for n, operand in enumerate(operands):
            if type(operand) is Traced:
                value.needs_gradient |= operand.value.needs_gradient and rule.differentiates(n)
                value.of_weights &= operand.value.of_weights
                value.is_known &= operand.value.is_known
        value.needs_gradient &= is_float(y.dtype)
        self._add(Node(rule, tuple(map(_noted, operands)), options, value))
        return Traced(y, value, self)

    def call(self, cell: Any, inputs: tuple[Any, ...]) -> Any:
        """Runs a cell that has its own backward. Only its first input gets a gradient."""
        operands = mapped(operand_of, inputs)
        if any(needs_gradient(label) for label in leaves(operands[1:])):
            name = type(cell).__name__
            raise TypeError(f"{name} gives its labels no gradient; pass them through stop_gradient")
        first, *others = mapped(_array_of, operands)
        step = Fused(cell, self._dropouts)
        with setting(RECORDING, None), setting(COMPUTE_DTYPE, None):
            y, _ = run_alone(self.machine.block(step).forward(first, tuple(others)))
        self._dropouts += len(self.machine.dropouts[step])
        parameters = list(cell.get_parameters())
        values = [operand.value for operand in leaves(operands) if type(operand) is Traced]
        is_known = self._knows(parameters) and all(value.is_known for value in values)
        trains = any(p in self.trained for p in parameters) or any(v.needs_gradient for v in values)

        def traced(result: Any) -> Any:
            if not isinstance(result, (np.ndarray, np.generic)):
                return result
            made = self.enter(np.asarray(result), trains)
            made.value.is_known = is_known
            return made

        y = mapped(traced, y)
        self._add(Node(step, mapped(_noted, operands), {}, mapped(_noted, y)))
        return y

    def call_pipeline(self, wrapper: Any, inputs: tuple[Any, ...]) -> Any:
        if any(map(needs_gradient, leaves(mapped(operand_of, inputs)))):
            raise TypeError(
                f"{type(wrapper).__name__} gives its inputs no gradient; use grad_position=None, "
                "and put all that is trained inside it"
            )
        return self.call(self.wrappers(wrapper), inputs)

    def _knows(self, parameters: list[Parameter]) -> bool:
        return bool(self.machine.builder.elsewhere.isdisjoint(parameters))

    def _add(self, node: Node) -> None:
        if not (type(node.result) is Value and node.result.of_weights):
            if self.visits[-1:] != [self.label]:
                self.visits.append(self.label)
            node.visit, node.region = len(self.visits) - 1, self.region
        self.nodes.append(node)


def recorded(function: Callable[..., Any], arrays: Iterable[Array]) -> Part:
    """A function of arrays, written with `ops`, as a part that `Replay` differentiates."""
    recording = Recording(Machine(Scout()), ())
    inputs = [recording.enter(array, needs_gradient=True) for array in arrays]
    with setting(RECORDING, recording):
        y = function(*inputs)
    return whole_part(recording.nodes, [x.value for x in inputs], [y.value])


def needs_gradient(operand: Any) -> bool:
    return type(operand) is Traced and operand.value.needs_gradient


def _array_of(operand: Any) -> Any:
    return operand.array if type(operand) is Traced else operand


def _noted(operand: Any) -> Any:
    """A constant is copied, since its owner may change it before the replay."""
    if type(operand) is Traced:
        return operand.value
    return (
        operand.copy() if isinstance(operand, np.ndarray) and operand.flags.writeable else operand
    )


def _value_of(parameter: Parameter) -> Array:
    return parameter.array.astype(COMPUTE_DTYPE.get() or parameter.dtype, copy=False)


def operand_of(given: Any) -> Any:
    """A plain array, a Python number, or a value of the recording at hand."""
    recording = RECORDING.get()
    if isinstance(given, Parameter):
        given = recording.read(given) if recording else _value_of(given)
    if type(given) is Traced:  # one from an earlier call, such as a cache, is a constant
        return given if given.recording is recording else given.array
    return np.asarray(given) if type(given) is Tensor else given


def apply(rule: Rule, *given: Any, **options: Any) -> Any:
    operands = [_numeric(operand_of(operand)) for operand in given]
    if any(type(operand) is Traced for operand in operands):
        return RECORDING.get().apply(rule, operands, options)
    return rule.evaluate(operands, options).view(Tensor)


def _numeric(operand: Any) -> Any:
    if isinstance(operand, np.generic):  # such as `np.sqrt(64)`, which must not widen a Tensor
        return operand.item()
    if isinstance(operand, (Traced, np.ndarray, int, float)):
        return operand
    if isinstance(operand, (list, tuple, range)):
        return np.asarray(Tensor(operand))
    raise TypeError(f"expected a Tensor or a number, not {type(operand).__name__}")


@contextmanager
def inside(cell: Any) -> Iterator[None]:
    """What is recorded meanwhile is on the cell's stage, and is recomputed if the cell is."""
    recording, dtype = RECORDING.get(), None if cell.is_loss else cell.compute_dtype
    outer = recording and recording.region
    if recording and recording.staged and cell.pipeline_stage is not None:
        recording.label = cell.pipeline_stage
    if recording and cell.recomputed and outer is None:
        recording.region = object()
    with setting(COMPUTE_DTYPE, dtype):
        yield
    if recording:
        recording.region = outer


def cast_for(cell: Any, inputs: Any) -> Any:
    """After `to_float`, a cell takes its floats in that type. A loss takes at least float32."""

    def cast(given: Any) -> Any:
        if not isinstance(given, (np.ndarray, Operand)) or not is_float(given.dtype):
            return as_tensor(given)
        dtype = wide_dtype(given.dtype) if cell.is_loss else cell.compute_dtype or given.dtype
        return as_tensor(given) if dtype == given.dtype else apply(CAST, given, dtype=dtype)

    return mapped(cast, inputs)
