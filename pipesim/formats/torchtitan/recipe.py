"""Reads a Python recipe of torchtitan 0.3 or later from its syntax tree. Nothing is executed."""

from __future__ import annotations

import ast
import operator
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

from pipesim.errors import InputError, suggest
from pipesim.formats.imported import Imported
from pipesim.formats.keys import Keys
from pipesim.formats.torchtitan.config import HALVED_MOMENTS, Config

MAX_RECIPE_BYTES = 256 * 1024
_MOST_STEPS = 100_000
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_LOSS_CHUNKS = 8  # the default of ChunkedLossWrapper
_SECTIONS = ("training", "parallelism", "compile", "activation_checkpoint", "debug", "optimizer")
_BUILDERS = ("build_model_config", "model_registry")
_MODES = {"Full": "full", "MemoryBudget": "memory_budget"}
_FAMILY = r"llama3|qwen3(?!_\d\b)|deepseek_v3|gpt_oss"


@dataclass
class Built:
    """What a call returns: the callee's name, and its arguments as attributes."""

    name: str
    keys: dict[str, Any] = field(default_factory=dict)

    def part(self, key: str) -> Built:
        found = self.keys.setdefault(key, Built(""))
        return found if isinstance(found, Built) else Built("")


class _Recipe:
    def __init__(self, module: ast.Module) -> None:
        self.functions = {n.name: n for n in module.body if isinstance(n, ast.FunctionDef)}
        self.skipped_lines: list[int] = []
        self._steps = 0
        self._globals: dict[str, Any] = {}
        constants = [n for n in module.body if isinstance(n, ast.Assign | ast.AnnAssign)]
        self._run(constants, self._globals)

    def call(self, name: str, given: dict[str, Any]) -> Any:
        own = (function := self.functions[name]).args
        defaults = [*zip(own.args[::-1], own.defaults[::-1], strict=False)]
        defaults += [(a, d) for a, d in zip(own.kwonlyargs, own.kw_defaults, strict=True) if d]
        names = self._globals | {a.arg: self._value(d, self._globals) for a, d in defaults}
        names |= {a.arg: given[str(n)] for n, a in enumerate(own.args) if str(n) in given}
        return self._run(function.body, names | given)

    def _run(self, body: list[Any], names: dict[str, Any]) -> Any:
        for statement in body:
            match statement:
                case ast.Return(value):
                    return self._value(value, names)
                case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target):
                    self._assign(target, self._value(statement.value, names), names)
                case ast.Expr(ast.Call() as call):
                    made = self._called(call, names)
                    is_foreign = ast.unparse(call.func) not in self.functions
                    if is_foreign and any(isinstance(v, Built) for v in made.keys.values()):
                        self.skipped_lines.append(statement.lineno)  # it may change its argument
                case ast.With() | ast.Try() | ast.If() | ast.For() | ast.While() | ast.AugAssign():
                    self.skipped_lines.append(statement.lineno)
        return None

    def _assign(self, target: ast.expr, value: Any, names: dict[str, Any]) -> None:
        match target:
            case ast.Name(name):
                names[name] = value
            case ast.Attribute(of, key) if isinstance(owner := self._value(of, names), Built):
                owner.keys[key] = value

    def _value(self, node: ast.expr | None, names: dict[str, Any]) -> Any:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise RecursionError
        match node:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in names:
                return names[name]
            case ast.List(items) | ast.Tuple(items):
                return [self._value(item, names) for item in items]
            case ast.Attribute(of, key) if isinstance(owner := self._value(of, names), Built):
                if key == "max_context_length" and owner.keys.get("seq_len"):
                    return owner.keys["seq_len"]
                if key in _SECTIONS:
                    return owner.keys.setdefault(key, Built(""))
                return owner.keys.get(key, Built(ast.unparse(node)))
            case ast.UnaryOp(ast.USub(), ast.Constant(value)):
                return -value if isinstance(value, int) else None
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                sides = self._value(left, names), self._value(right, names)
                if all(isinstance(side, int) and 0 < side < 2**48 for side in sides):
                    return _ARITHMETIC[type(sign)](*sides)
            case ast.Call():
                return self._called(node, names)
        return Built(ast.unparse(node))

    def _called(self, node: ast.Call, names: dict[str, Any]) -> Any:
        name = ast.unparse(node.func)
        given = {str(n): self._value(value, names) for n, value in enumerate(node.args)}
        given |= {word.arg or "": self._value(word.value, names) for word in node.keywords}
        if name in self.functions:
            return self.call(name, given)
        is_copy = name.endswith(("apply_transforms", "replace"))
        if is_copy and isinstance(first := given.pop("0", None), Built):
            return Built(first.name, first.keys | {"transforms": given.pop("1", [])} | given)
        return Built(name, given)


def read_recipe(imported: Imported, text: str, function: str | None = None) -> None:
    """Of several recipes in one file, `function` or else the first that is not for debugging."""
    if len(text) > MAX_RECIPE_BYTES:
        problem = f"is past the limit of {MAX_RECIPE_BYTES:,} bytes for a recipe"
        raise InputError(f"{problem}; shorten it")
    try:
        with warnings.catch_warnings(action="ignore"):
            recipe = _Recipe(ast.parse(text))
        name, config = _chosen(imported, recipe, function, imported.changes.get("training.seq_len"))
    except SyntaxError as error:
        raise InputError(f"not valid Python ({error.msg}); mend it", line=error.lineno) from None
    except (RecursionError, MemoryError):
        raise InputError("nests or repeats past what pipesim follows; simplify it") from None
    if skipped := sorted({*recipe.skipped_lines}):
        imported.assumed.append(f"the statements at lines {skipped} change nothing")
    if not config.name.endswith("Trainer.Config") and "training" not in config.keys:
        imported.assumed.append(f"{config.name}, which is in another file, changes no default")
    family = re.search(rf"models\.({_FAMILY}) import", text) or re.search(f"({_FAMILY})", name)
    Config(imported, Keys(_as_sections(imported, config, family[1] if family else ""))).read()


def _chosen(
    imported: Imported, recipe: _Recipe, name: str | None, seq_len: Any
) -> tuple[str, Built]:
    found = {}
    for each in (n for n in recipe.functions if not n.startswith("_")):
        recipe.skipped_lines = []
        built = recipe.call(each, {"seq_len": seq_len} if isinstance(seq_len, int) else {})
        if isinstance(built, Built) and built.keys.keys() & {"training", "parallelism"}:
            found[each] = built, recipe.skipped_lines
    if not found:
        raise InputError("has no function that returns a Trainer.Config; import the file that has")
    if name and name not in found:
        raise InputError(f"is no recipe of this file; {suggest(name, found)}", key="--var config")
    usual = min(found, key=lambda each: "debug" in each)
    if not name and len(found) > 1:
        imported.assumed.append(f"the recipe {usual}; --var config=NAME chooses another")
    config, recipe.skipped_lines = found[name := name or usual]
    return name, config


def _as_sections(imported: Imported, config: Built, family: str) -> dict[str, Any]:
    """The same job in the keys of the TOML."""
    training, degrees = (_plain(config.part(key)) for key in ("training", "parallelism"))
    model = config.part("model_spec" if "model_spec" in config.keys else "model")
    is_named = model.name.endswith(_BUILDERS)
    flavour = model.keys.get("flavor", model.keys.get("0")) if is_named else ""
    if "num_tokens_per_microbatch_per_dp_rank" in training or "max_context_length" in training:
        _count_sequences(training, degrees)
    for key, value in (*training.items(), *degrees.items()):
        if isinstance(value, Built) and not key.endswith(("steps", "balancer")):
            is_length = "max_context_length" in value.name
            fix = "add --set training.seq_len=N" if is_length else "write the number"
            raise InputError(f"is computed, as {value.name[:60]}; {fix}", key=key)
    remat = config.keys.get("activation_remat", config.keys.get("activation_checkpoint", Built("")))
    mode = "none"
    if isinstance(remat, Built):
        named = (mode for word, mode in _MODES.items() if word in remat.name)
        mode = remat.keys.get("mode", next(named, "selective"))
    converters, transforms = str(model.keys.get("converters")), str(config.keys.get("transforms"))
    compiled, overlap = _plain(config.part("compile")), "enable_async_tensor_parallel"
    if "AsyncTensorParallel" in transforms or compiled.get(overlap) is True:
        degrees[overlap] = True
    if isinstance(backend := model.keys.get("moe_comm_backend"), str):
        degrees["expert_parallel_comm_backend"] = backend
    if model.keys.get("num_mtp_layers"):
        imported.unmodelled.append("num_mtp_layers; --set model.mtp_layers=N adds them")
    imported.put("parallel.cp_kind", "all_to_all" if "Ulysses" in transforms else None)
    if training.get("disable_cuda_graphs") is False:
        imported.put("training.cuda_graphs", ["full_iteration"])
    imported.unmodelled += re.findall(r"(?:NVFP4|LoRA|TokenDispatcher)\w*", converters + transforms)
    loss, is_current = config.part("loss"), model.name.endswith("build_model_config")
    regions = model.keys.get("local_compile_regions", ["loss"] * is_current)
    imported.put("training.fused_loss", "'loss'" in str(regions) or None)
    optimizer = _plain(config.part("optimizer"))
    if "'moment_dtype': 'bfloat16'" in str(config.keys.get("optim")):
        optimizer["implementation"] = HALVED_MOMENTS
    return {
        "model": {
            "name": family,
            "flavor": flavour if isinstance(flavour, str) else "",
            "converters": ".mx" if "MXFP8" in converters else "float8" * ("Float8" in converters),
        },
        "training": training,
        "parallelism": degrees,
        "activation_checkpoint": {"mode": mode, "selective_ac_option": "op"},
        "compile": compiled,
        "debug": _plain(config.part("debug")),
        "optimizer": optimizer,
        "loss": {"num_chunks": _LOSS_CHUNKS} | _plain(loss) if "Chunked" in loss.name else {},
    }


def _plain(built: Built) -> dict[str, Any]:
    return {key: value for key, value in built.keys.items() if value is not None}


def _count_sequences(training: dict[str, Any], degrees: dict[str, Any]) -> None:
    """Version 0.4 counts a batch in tokens."""
    key = "num_tokens_per_microbatch_per_dp_rank"
    length, tokens = training.get("max_context_length", 2048), training.get(key, 16384)
    in_all = training.get("num_tokens_per_train_step", -1)
    count = degrees.get("num_pp_microbatches", 1)
    if all(isinstance(size, int) and size for size in (length, tokens, in_all, count)):
        if tokens % length:
            raise InputError(f"is not a multiple of the length, {length}; change it", key=key)
        degrees["pipeline_parallel_microbatch_size"] = size = tokens // length
        is_piped = degrees.get("pipeline_parallel_degree", 1) != 1
        training |= {"seq_len": length, "local_batch_size": size * (count if is_piped else 1)}
        training["global_batch_size"] = max(-1, in_all // length)
