"""`Cell`, the base of layers, containers and wrappers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from textwrap import indent
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from pipesim.errors import InputError, shown
from pipesim.nn.builder import Builder
from pipesim.nn.parameter import UNNAMED, Parameter, ParameterTuple, dotted
from pipesim.nn.tape.recording import cast_for, inside
from pipesim.nn.tensor import RECORDING, Tensor, as_tensor
from pipesim.runtime.blocks import Block
from pipesim.runtime.messages.lockstep import run_alone
from pipesim.runtime.precision import Array, Dtype, float_dtype

NO_SHARDING_SEARCH = (
    "needs a search for operators' sharding; use TensorParallel or Transformer(tp=)"
)


class Cell:
    """A cell defines `construct`, with `ops` and other cells. Or it brings its own backward: it
    then defines `forward`, `backward_input` and, if it has parameters, `backward_weight`.

    Every device runs its own shallow copy of such a layer, in which `self.weight.data` is that
    device's array. These methods must not change their arguments or keep anything on `self`.
    """

    auto_prefix = True
    has_script = False  # a `construct` that is differentiated by recording it
    feature_axis: int | None = None  # of its output, if the layer settles that
    elementwise = False  # so it can stand inside `TensorParallel`
    is_loss = False  # so its forward also takes the labels
    tp = 1
    sequence_parallel = False
    regather_inputs = False
    recomputed = False
    compute_dtype: Dtype | None = None
    training = False
    _pipeline_stage: int | None = None
    _path = ""  # in the outermost cell that has named its parameters

    def __init__(self, auto_prefix: bool = True) -> None:
        self.auto_prefix = auto_prefix

    def __init_subclass__(cls) -> None:
        """A class that brings only a `construct` is trained as that says, not as its base is."""
        if {"forward", "build", "chain"} & set(vars(cls)):
            cls.has_script = False
        elif "construct" in vars(cls):
            cls.has_script = True

    def forward(self, x: Any, /, *labels: Any) -> tuple[Any, Any]:
        """The output, and the arrays to save for `backward_input`."""
        raise self._incomplete("forward")

    def backward_input(self, saved: Any, dy: Any, /) -> tuple[Any, Any]:
        """The input's gradient, and the arrays to keep for `backward_weight`."""
        raise self._incomplete("backward_input")

    def backward_weight(self, pending: Any, /) -> Mapping[str, Array]:
        """The gradient of each parameter, under the name of its attribute."""
        if self.extends_built_in:
            return {}
        raise self._incomplete("backward_weight")

    @property
    def extends_built_in(self) -> bool:
        """Whether its passes are pipesim's, which do not read the parameters that it adds."""
        kind = type(self)
        own, *passes = (
            each.__module__.startswith("pipesim.")
            for each in (kind, kind.forward, kind.backward_weight)
        )
        return all(passes) and not own

    def _incomplete(self, method: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} has no {method}; a cell defines construct, or else forward, "
            "backward_input and backward_weight"
        )

    def construct(self, *inputs: Any) -> Any:
        """The output on one device."""
        check_inputs(self, len(inputs))
        if (links := self.chain()) is not None and RECORDING.get():
            return reduce(
                lambda x, link: link(x, *inputs[1:] * bool(loss_of(link))), links, inputs[0]
            )
        if recording := RECORDING.get():
            check_uncut(self, recording.label, recording.staged)
            y = recording.call(self, inputs)
        else:
            x, *labels = (np.asarray(given) for given in inputs)
            y = as_tensor(run_alone(self.build(Builder()).forward(x, tuple(labels)))[0])
        if isinstance(y, Tensor):
            y.feature_axis = last_of(self).feature_axis
        return y

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if not (self.has_script or RECORDING.get()):
            return self.construct(*inputs, **named)
        with inside(self):
            inputs, named = cast_for(self, (inputs, named)) if self.has_script else (inputs, named)
            return self.construct(*inputs, **named)

    @property
    def is_scripted(self) -> bool:
        """Whether it, or a cell in it, has to be recorded to be differentiated."""
        return any(cell.has_script for _, cell in self.cells_and_names())

    def chain(self) -> Sequence[Cell] | None:
        """The cells that this one merely runs in turn, between which a pipeline may be cut."""
        return None

    def build(self, builder: Builder) -> Block:
        """How one device computes this cell."""
        links = self.chain()
        return builder.leaf(self) if links is None else builder.chain(*links)

    def build_with(self, following: Cell, builder: Builder) -> Block | None:
        """One block for this cell and the next, where that saves communication."""
        return None

    @property
    def pipeline_stage(self) -> int | None:
        return self._pipeline_stage

    @pipeline_stage.setter
    def pipeline_stage(self, stage: int) -> None:
        if isinstance(stage, bool) or not isinstance(stage, (int, np.integer)):
            raise TypeError(f"a pipeline stage must be an int, not {stage!r}")
        if stage < 0:
            raise ValueError(f"a pipeline stage must be 0 or more, not {stage}")
        self._pipeline_stage = int(stage)

    def recompute(self, mode: bool = True) -> Self:
        """Keep only this cell's input, and repeat its forward in the backward pass."""
        self.recomputed = mode
        return self

    def to_float(self, dst_type: DTypeLike) -> Self:
        """Compute in this type. The parameters keep theirs, and serve as master weights."""
        for _, cell in self.cells_and_names():
            cell.compute_dtype = float_dtype(dst_type)
        return self

    def set_train(self, mode: bool = True) -> Self:
        for _, cell in self.cells_and_names():
            cell.training = mode
        return self

    def set_grad(self, requires_grad: bool = True) -> Self:
        """Changes nothing: any cell can be differentiated."""
        return self

    def add_flags(self, **flags: object) -> Self:
        """They steer MindSpore's compiler, so here they are only set as attributes."""
        vars(self).update(flags)
        return self

    def add_flags_recursive(self, **flags: object) -> Self:
        for _, cell in self.cells_and_names():
            cell.add_flags(**flags)
        return self

    def shard(self, *_: object, **__: object) -> NoReturn:
        raise InputError(NO_SHARDING_SEARCH, key="shard")

    def __repr__(self) -> str:
        lines = [
            f"({name}): {value!r}"
            for name, value in vars(self).items()
            if isinstance(value, (Cell, Parameter))
        ]
        inside = "".join(f"\n{indent(line, '  ')}" for line in lines)
        return f"{type(self).__name__}({inside})"

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, ParameterTuple):
            for number, each in enumerate(value):
                if not each.has_cell:
                    setattr(self, f"{name}_{number}", each)
        elif isinstance(value, Parameter):
            self._adopt({value: dotted(self._path, name) if value.name == UNNAMED else value.name})
        elif isinstance(value, Cell) and (self.auto_prefix or self._path):
            cells, names = _walk(value, dotted(self._path, name))
            self._adopt(names)
            for path, cell in cells.values():
                vars(cell)["_path"] = path
        super().__setattr__(name, value)

    def _adopt(self, names: Mapping[Parameter, str]) -> None:
        adopted = vars(self).setdefault("_adopted", set())
        for parameter in names.keys() - adopted:  # a tied weight keeps its first name
            parameter.name, parameter.has_cell = names[parameter], True
        adopted.update(names)

    def name_cells(self) -> dict[str, Cell]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Cell)}

    def cells(self) -> list[Cell]:
        return list(self.name_cells().values())

    def cells_and_names(self, *, name_prefix: str = "") -> Iterator[tuple[str, Cell]]:
        """This cell and all below it, each once, with its dotted path."""
        return iter(_walk(self, name_prefix)[0].values())

    def parameters_and_names(self, name_prefix: str = "") -> Iterator[tuple[str, Parameter]]:
        return ((path, parameter) for parameter, path in _walk(self, name_prefix)[1].items())

    def get_parameters(self, expand: bool = True) -> Iterator[Parameter]:
        """Without `expand`, only this cell's own."""
        if expand:
            return iter(_walk(self, "")[1])
        return (value for value in vars(self).values() if isinstance(value, Parameter))

    def parameters_dict(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in self.get_parameters()}

    def trainable_params(self, recurse: bool = True) -> list[Parameter]:
        return [parameter for parameter in self.get_parameters(recurse) if parameter.requires_grad]


def _walk(root: Cell, prefix: str) -> tuple[dict[int, tuple[str, Cell]], dict[Parameter, str]]:
    """The first path of each cell and parameter, in one pass: a mixture has 10⁵ of them."""
    cells: dict[int, tuple[str, Cell]] = {}
    parameters: dict[Parameter, str] = {}
    unseen = [(prefix, root)]
    while unseen:
        path, cell = unseen.pop()
        if id(cell) in cells:
            continue
        cells[id(cell)], stem, below = (path, cell), path and f"{path}.", len(unseen)
        for name, value in vars(cell).items():
            if isinstance(value, (Cell, Parameter)):
                if isinstance(value, Cell):
                    unseen.insert(below, (stem + name, value))
                else:
                    parameters.setdefault(value, stem + name)
    return cells, parameters


def require_cell(value: object, name: str) -> Cell:
    if not isinstance(value, Cell):
        raise TypeError(f"{name}: expected a Cell, not {shown(value)}")
    return value


def last_of(network: Cell) -> Cell:
    while not network.has_script and (links := network.chain()):
        network = links[-1]
    return network


def loss_of(network: Cell) -> Cell | None:
    """The loss in which the network ends, if it does."""
    return last if (last := last_of(network)).is_loss else None


def check_inputs(network: Cell, count: int) -> None:
    if count == 0 or (count > 1 and not (loss_of(network) or network.is_scripted)):
        name = type(network).__name__
        raise TypeError(f"{name} takes one input, and labels if it ends in a loss; got {count}")


def check_uncut(cell: Cell, label: int, staged: bool) -> None:
    for path, inner in cell.cells_and_names() if staged else ():
        if inner.pipeline_stage not in (None, label):
            raise InputError(
                f"{path} is on stage {inner.pipeline_stage}, but its {type(cell).__name__} is "
                f"on stage {label} and cannot be cut; place that as a whole",
                key="pipeline_stage",
            )
