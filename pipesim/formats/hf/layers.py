"""What a config's lists say of each layer, as a model's pattern and its changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from pipesim.formats.hf.family import Step
from pipesim.formats.keys import Keys
from pipesim.spec import values
from pipesim.spec.model_keys import MAX_LAYERS

Flat = dict[str, Any]


def numbers(model: Flat) -> range:
    return range(min(model.get("layers") or 0, MAX_LAYERS))


def kinds(model: Flat, config: Keys, key: str) -> list[str]:
    """One for each layer, or none. Some lists go on into the prediction layers."""
    listed = config.get(key, [])
    if not isinstance(listed, list) or 0 < len(listed) < len(numbers(model)):
        raise config.error(key, f"needs one entry for each of the {model['layers']} layers")
    return [str(kind).lower() for kind in listed[: len(numbers(model))]]


def listed(config: Keys, key: str) -> tuple[int, ...] | None:
    return config.read(key, lambda given: values.each(given, lambda n: values.whole(n, 0)), None)


def change(model: Flat, layers: Iterable[int], **keys: Any) -> None:
    if chosen := list(layers):
        model["layer_changes"] = [*model.get("layer_changes", ()), {"layers": chosen, **keys}]


def full_layers(model: Flat, config: Keys) -> list[int]:
    """Those that have no window."""
    if given := kinds(model, config, "layer_types"):
        return [number for number, kind in enumerate(given) if kind == "full_attention"]
    every = model.get("full_attention_every")
    return [number for number in numbers(model) if every and (number + 1) % every == 0]


def windows(model: Flat, config: Keys) -> None:
    """A list of each layer's kind of attention overrides the family's period."""
    if not model.get("sliding_window") or not config.get("layer_types"):
        return
    full, model["full_attention_every"] = full_layers(model, config), None
    if len(full) == model["layers"]:
        model["sliding_window"] = None
    elif full and full == list(numbers(model)[full[0] :: full[0] + 1]):
        model["full_attention_every"] = full[0] + 1
    else:
        change(model, full, sliding_window=0)


def set_dense(model: Flat, layers: Iterable[int]) -> None:
    dense = sorted(layers)
    model["dense_layers"] = leading = sum(place == layer for place, layer in enumerate(dense))
    change(model, dense[leading:], dense=True)


def dense_by_type(model: Flat, config: Keys) -> None:
    if given := kinds(model, config, "mlp_layer_types"):
        set_dense(model, (number for number, kind in enumerate(given) if kind == "dense"))


def wide_shared(model: Flat, _: Keys) -> None:
    """One shared expert with a width of its own counts as several, where the widths divide."""
    width, routed = model.pop("shared_ffn_hidden", 0), model.get("expert_ffn_hidden")
    count, rest = divmod(width or 0, routed or model.get("ffn_hidden") or 1)
    model |= (
        {"shared_experts": 1, "shared_ffn_hidden": width} if rest else {"shared_experts": count}
    )


def hybrid(mixer: str, attends: Callable[[int, Keys], bool]) -> Step:
    """Each layer is attention or `mixer`, and then an MLP or experts. `attends` is the default."""

    def step(model: Flat, config: Keys) -> None:
        others = ("linear_attention", "mamba", "conv")
        is_attention = [kind not in others for kind in kinds(model, config, "layer_types")]
        is_attention = is_attention or [attends(number, config) for number in numbers(model)]
        dense = {*range(model.pop("dense_layers", 0) or 0)}
        dense.update(*(each["layers"] for each in model.pop("layer_changes", ())))
        pairs = (
            ("*" if is_it else mixer) + ("E" if model.get("experts") and n not in dense else "-")
            for n, is_it in enumerate(is_attention)
        )
        set_pattern(model, "".join(pairs))

    return step


_KEYS_OF_SYMBOL = {
    "M": ("mamba",),
    "G": ("delta_net",),
    "C": ("conv_taps",),
    "E": ("expert", "top_", "shared_"),
    "*": ("indexer",),
}


def set_pattern(model: Flat, pattern: str) -> None:
    """Without the keys of parts that no layer has."""
    unused = tuple(key for s, keys in _KEYS_OF_SYMBOL.items() if s not in pattern for key in keys)
    model |= {key: None for key in model if key.startswith(unused)}
    model |= {"layer_pattern": pattern, "layers": len(pattern)}
