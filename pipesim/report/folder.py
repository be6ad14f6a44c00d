"""Writing a report folder: whole or not at all, and with no picture left from an earlier report."""

from __future__ import annotations

import json
import re
import struct
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipesim.errors import InputError
from pipesim.files import staged_folder

MAX_NAME_BYTES = 80
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk, after which any chunk may follow
Files = Mapping[str, str | bytes]


def default_folder(name: str) -> Path:
    return Path("reports", file_stem(name))


def file_stem(text: str) -> str:
    """Users' text as one harmless part of a path, on any file system."""
    stem = re.sub(r"[^\w.-]+|\.{2,}", "-", text).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return stem.strip(".-") or "unnamed"


def distinct_stems(texts: Iterable[str]) -> list[str]:
    """A stem for each text, no two alike even where letter case is ignored."""
    stems: dict[str, str] = {}
    for text in texts:
        stem = first = file_stem(text)
        number = 1
        while stem.casefold() in stems:
            number += 1
            stem = f"{first}-{number}"
        stems[stem.casefold()] = stem
    return list(stems.values())


def json_text(document: Any) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def write_folder(folder: Path, files: Files) -> None:
    """Write `files`, by name, and remove the pictures that only an earlier report had."""
    with staged_folder(folder) as draft:
        for name, content in files.items():
            if (folder / name).is_dir():  # found now, or the report would be replaced by half
                raise InputError(
                    "is a folder; move it, or choose another --out", file=folder / name
                )
            data = content.encode() if isinstance(content, str) else content
            if name.endswith(".png"):
                data = data[:_PNG_HEADER_BYTES] + _stamp(name) + data[_PNG_HEADER_BYTES:]
            (draft / name).write_bytes(data)
    written = {(folder / name).stat().st_ino for name in files}  # names may differ in case alone
    for picture in folder.glob("*.png"):
        with suppress(OSError):
            if picture.is_file() and picture.stat().st_ino not in written and _is_stamped(picture):
                picture.unlink()


def _stamp(name: str) -> bytes:
    """A PNG text chunk with the file's name: a user's own picture, or renamed copy, lacks it."""
    chunk = b"tEXtSoftware\0pipesim report: " + ascii(name).encode()
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))


def _is_stamped(picture: Path) -> bool:
    stamp = _stamp(picture.name)
    with picture.open("rb") as file:
        file.seek(_PNG_HEADER_BYTES)
        return file.read(len(stamp)) == stamp
