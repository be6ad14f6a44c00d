"""JSON to plain values, forgiving the comments and last commas that editors allow."""

from __future__ import annotations

import json
import re
from typing import Any

from pipesim.errors import InputError

# A string is matched first and kept, so that nothing inside it counts. Every branch that opens
# also matches at the end of the text, which keeps the scan linear.
_STRING = r'("(?:[^"\\]++|\\.?)*+"?)'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*+[}\]])", re.DOTALL)


def parse_json(text: str) -> Any:
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    try:
        return json.loads(text.replace("\N{NO-BREAK SPACE}", " "), object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg.lower()}); check the quotes, commas and braces"
        raise InputError(problem, line=error.lineno) from None
    except InputError:
        raise
    except (RecursionError, ValueError):
        raise InputError("has a nesting or a number past Python's limit; shorten it") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) is not value and mapping[key] != value:
            raise InputError("appears twice; keep one", key=key)
    return mapping
