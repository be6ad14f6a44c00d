"""A script's syntax tree, within limits on the parser's work."""

from __future__ import annotations

import re
from collections.abc import Callable

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from pipesim.errors import InputError

MAX_SCRIPT_BYTES = 128 * 1024
_PARSE_WORK = 10  # for each byte, and for each read
_READ_BYTES = 32
_MAX_READS = 50_000
_MAX_PIPES = 1000


def parse(text: str, spend: Callable[[int], None]) -> Node:
    data = re.sub(r"\\[ \t]+\n", "\\\\\n", text.replace("\N{NO-BREAK SPACE}", " ")).encode()
    if len(data) > MAX_SCRIPT_BYTES:
        raise InputError(f"is a script past the limit of {MAX_SCRIPT_BYTES:,} bytes; shorten it")
    if data.count(b"|") > _MAX_PIPES:  # a pipeline costs the parser the square of its length
        raise InputError(f"has more than the {_MAX_PIPES} pipes that pipesim follows; shorten it")
    spend(_PARSE_WORK * len(data))
    parser, reads = Parser(Language(tree_sitter_bash.language())), 0

    def read(offset: int, _: object) -> bytes:
        nonlocal reads
        reads += 1
        return data[offset : offset + _READ_BYTES] if reads <= _MAX_READS else b""

    parser.parse(read)  # on some unbalanced text it rereads for minutes, so first on a ration
    spend(_PARSE_WORK * reads)
    if reads > _MAX_READS:
        raise InputError("is more tangled than pipesim follows; check its quotes and brackets")
    return parser.parse(data).root_node
