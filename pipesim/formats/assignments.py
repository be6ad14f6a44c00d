"""Changes to a scenario, written as `--set` reads them."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

_PLAIN_WORD = re.compile(r"(?i)(?!(true|false|null|\de[\d-]*)$)\d?[a-z][\w.-]*")


def flow_yaml(value: Any) -> str:
    """One line, with quotes only where a word would otherwise mean something else."""
    if isinstance(value, Mapping):
        pairs = (f"{flow_yaml(key)}: {flow_yaml(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(flow_yaml, value))}]"
    is_plain = isinstance(value, str) and _PLAIN_WORD.fullmatch(value)
    return value if is_plain else json.dumps(value, ensure_ascii=False, default=str)


def as_assignments(changes: Mapping[str, Any]) -> list[str]:
    return [f"{key}={flow_yaml(value)}" for key, value in changes.items()]


def set_options(changes: Mapping[str, Any]) -> str:
    """As shell words."""
    return " ".join(f"--set {shlex.quote(word)}" for word in as_assignments(changes))
