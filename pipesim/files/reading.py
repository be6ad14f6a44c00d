"""Text as people save it."""

from __future__ import annotations

import gzip
import re
import zlib
from functools import partial
from itertools import islice
from pathlib import Path

from pipesim.errors import InputError, reason_of
from pipesim.files.access import note_input

MAX_TEXT_BYTES = 2**20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_BLOCK_BYTES = 2**18
_EXAMINED_BYTES = 4 * 2**20
_FENCE = re.compile(r"(?m)^```\w* *$")  # around a file that was pasted from a chat


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text, with LF line ends and no byte-order mark. A `.gz` is unpacked."""
    if len(data := _read(path, max_bytes + 1)) > max_bytes:
        raise InputError(f"larger than the limit of {max_bytes:,} bytes; shorten it", file=path)
    if "\0" in (text := _decoded(data)):
        raise InputError("not a text file; save it as UTF-8 text", file=path)
    return as_read(text)


def read_start(path: Path, size_bytes: int) -> str:
    """Enough of a file to tell its kind."""
    return _decoded(_read(path, size_bytes))


def as_read(text: str) -> str:
    """Pasted text, as it would come from a file."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return _FENCE.sub("", text) if _FENCE.match(text.lstrip()) else text


def _read(path: Path, most_bytes: int) -> bytes:
    note_input(path)
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            blocks = iter(partial(file.read, _BLOCK_BYTES), b"")  # one read reserves all it may get
            return b"".join(islice(blocks, most_bytes // _BLOCK_BYTES + 1))[:most_bytes]
    except FileNotFoundError:
        raise InputError("no such file; check the path", file=path) from None
    except IsADirectoryError:
        raise InputError("this is a folder; name a file in it", file=path) from None
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"cannot be read ({reason_of(error)})", file=path) from None


def _decoded(data: bytes) -> str:
    import chardet

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=_EXAMINED_BYTES)
    return data.decode(found["encoding"] or "utf-8", errors="replace")
