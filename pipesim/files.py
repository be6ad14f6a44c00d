"""Reading text as people save it, and writing files so that a failure leaves the old ones whole."""

from __future__ import annotations

import codecs
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipesim.errors import InputError

MAX_TEXT_BYTES = 2**20
_FENCE = re.compile(r"(?m)^```\w* *$")  # around a file that was pasted from a chat
_BYTE_ORDER_MARKS = (  # UTF-32 first, since its little-endian mark starts with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text, from any usual encoding, with LF line ends and no byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise InputError("no such file; check the path", file=path) from None
    except IsADirectoryError:
        raise InputError("this is a folder; name a file in it", file=path) from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be read ({_reason(error)})", file=path) from None
    if len(data) > max_bytes:
        raise InputError(f"larger than the limit of {max_bytes:,} bytes; shorten it", file=path)
    text = _decode(data)
    if "\0" in text:
        raise InputError("not a text file; save it as UTF-8 text", file=path)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _FENCE.sub("", text) if _FENCE.match(text.lstrip()) else text


def _decode(data: bytes) -> str:
    for marks, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(marks):
            return data.decode(encoding, errors="replace")
    if b"\0" in data[:2]:  # UTF-16 without a mark: ASCII text has a zero in every other byte
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, as UTF-8, with the line ends that `text` has."""
    with _writing(path):
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(text.encode())
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(_draft_name())
        try:
            draft.write_bytes(text.encode())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` only if the block succeeds.

    Other files in `folder` stay, since it may be one that the user keeps things in.
    """
    with _writing(folder):
        is_new = not folder.exists()
        draft = folder / _draft_name()
        draft.mkdir(parents=True)
        try:
            yield draft
            for file in sorted(draft.iterdir()):
                os.replace(file, folder / file.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def _draft_name() -> str:
    return f".pipesim-{secrets.token_hex(4)}"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot be written ({_reason(error)}); choose another place"
        raise InputError(problem, file=path) from None


def _reason(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error)).lower()
