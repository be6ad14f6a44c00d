"""A family of models: which keys of its config give which keys of a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pipesim.formats.keys import ABSENT, Keys
from pipesim.spec import values
from pipesim.spec.model import Model

Rule = str | Callable[[Keys], Any]  # a key of the config, or a function of several
Step = Callable[[dict[str, Any], Keys], None]  # changes the model's keys, by the config's lists
SIZES = ("layers", "hidden", "heads", "vocab")


@dataclass(frozen=True)
class Family:
    """`rules` and `defaults` go by the keys of a model, with a dot inside a nested one.

    `only` has the keys whose other values give an architecture that pipesim cannot describe.
    """

    rules: Mapping[str, Rule]
    defaults: Mapping[str, Any]
    only: Mapping[str, Any] = field(default_factory=dict)
    steps: tuple[Step, ...] = ()

    def like(self, *sizes: int, reads: Mapping[str, Rule] | None = None, **defaults: Any) -> Family:
        """A relative, with its own default sizes, further rules and other defaults."""
        defaults |= dict(zip((*SIZES, "ffn_hidden"), sizes, strict=False))
        return replace(
            self, rules={**self.rules, **(reads or {})}, defaults={**self.defaults, **defaults}
        )

    def limited(self, **only: Any) -> Family:
        return replace(self, only={**self.only, **only})

    def then(self, *steps: Step) -> Family:
        return replace(self, steps=self.steps + steps)

    def read(self, config: Keys) -> dict[str, Any]:
        """A key that is absent takes the family's default, and one that is null takes none."""
        for key, allowed in self.only.items():
            if str(config.get(key, allowed)).lower() != str(allowed).lower():
                problem = (
                    f"pipesim can describe only {allowed}; give the nearest model as a mapping"
                )
                raise config.error(key, problem)
        flat = dict(self.defaults)
        for key, rule in self.rules.items():
            if callable(rule):
                flat[key] = rule(config)
            elif config.find(rule)[1] is not ABSENT:
                is_flag = key in Model.model_fields and Model.model_fields[key].annotation is bool
                low = int(key in (*SIZES, "ffn_hidden", "kv_heads", "head_dim", "top_k"))
                flat[key] = config.read(
                    rule, values.flag if is_flag else partial(values.whole, low=low), None
                )
        for step in self.steps:
            step(flat, config)
        if not flat.get("sliding_window"):
            flat |= {"full_attention_every": None, "chunked_window": None}
        if not flat.get("experts") or flat.get("expert_groups") in (None, 1):
            flat |= {"expert_groups": None, "top_groups": None}
        model: dict[str, Any] = {}
        for key, value in flat.items():
            outer, _, inner = key.partition(".")
            if inner and (value or value is False):
                model.setdefault(outer, {})[inner] = value
            elif value:
                model[key] = value
        return {key: model[key] for key in Model.model_fields if key in model}
