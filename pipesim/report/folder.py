"""Writing a report folder: whole or not at all, and over no file but those of an earlier report.

A picture of pipesim's carries a stamp, and the folder's record has a digest of each other file, so
a table that its user has edited is the user's. Where there is no record, a file's start decides.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import struct
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipesim.errors import InputError
from pipesim.files import claim, staged_folder

MAX_NAME_BYTES = 80
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk, after which any chunk may follow
Files = Mapping[str, str | bytes]
RECORD = ".pipesim-report.json"
RECORD_VERSION = 1
REPORTS = {
    "run": "report.html results.csv results.json explanation.json "
    "bubble.png memory.png time-memory.png timeline-{}.png",
    "plan": "report.html plans.csv plans.json time-memory.png timeline.png cost-days.png",
    "sweep": "report.html sweep.csv sweep.json rows.jsonl "
    "time-{0}.png bubble-{0}.png throughput-{0}.png memory-{0}.png",
    "validate": "validation.csv validation.json predicted-measured.png",
    "execute": "execute.json measured.png",
}
_START_BYTES = 4096
_STARTS = {
    ".html": rb"(?s)<!doctype html>.*\xc2\xb7 pipesim</title>",
    ".json": rb'{\n  "version": \d+,\n  "(name": .*\n  "(model|considered|keys|processes|passed)'
    rb'|time_parts_s|overall)": ',
    ".csv": rb".*\bstep_time_s,(bubble_fraction|tokens_per_s|measured_step_time_s),|\n\Z",
    ".jsonl": rb'{"version": \d+, "point": |\Z',
}
_NOT_OWN = (
    "would be replaced by the report, and is not as pipesim wrote it; "
    "move it, or choose another --out"
)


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


def claim_report(folder: Path | None, command: str, titles: Iterable[str] = ()) -> None:
    """Refuse, before the work starts, a folder in which the report would replace another's file.

    `titles` are a run's labels, or the keys of a sweep.
    """
    if folder is None:
        return
    stems = distinct_stems(titles) or [""]
    _claim(folder, sorted({name.format(s) for name in REPORTS[command].split() for s in stems}))


def write_folder(folder: Path, files: Files) -> None:
    """Write `files`, by name, and remove the pictures that only an earlier report had."""
    digests = _claim(folder, files)
    with staged_folder(folder) as draft:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            if name.endswith(".png"):
                data = data[:_PNG_HEADER_BYTES] + _stamp(name) + data[_PNG_HEADER_BYTES:]
            else:
                digests[name] = _digest(data)
            (draft / name).write_bytes(data)
        (draft / RECORD).write_text(json_text({"version": RECORD_VERSION, "sha256": digests}))
    written = {(folder / name).stat().st_ino for name in files}  # names may differ in case alone
    for picture in folder.glob("*.png"):
        with suppress(OSError):
            if picture.stat().st_ino not in written and _is_own(picture, digests):
                picture.unlink()


def _claim(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Returns the digests of the files that earlier reports left there."""
    digests = _recorded(folder / RECORD)
    for file in (folder / name for name in names):
        claim(file)
        if os.path.lexists(file) and not _is_own(file, digests):
            raise InputError(_NOT_OWN, file=file)
    return digests


def _recorded(record: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        document = json.loads(record.read_bytes())
        if document["version"] <= RECORD_VERSION:
            return dict(document["sha256"])
    if os.path.lexists(record):
        raise InputError("is damaged or from a newer pipesim; delete it, or upgrade", file=record)
    return {}


def _is_own(file: Path, digests: Mapping[str, str]) -> bool:
    """Whether the file is as pipesim wrote it."""
    if file.is_symlink() or not file.is_file() or not os.access(file, os.R_OK):
        return False
    with file.open("rb") as stream:
        if file.name in digests:
            return _digest(stream.read()) == digests[file.name]
        start = stream.read(_START_BYTES)
    if file.suffix == ".png":
        return start.startswith(_stamp(file.name), _PNG_HEADER_BYTES)
    beside = file.suffix != ".csv" or _is_own(file.with_suffix(".json"), digests)
    return beside and file.suffix in _STARTS and bool(re.match(_STARTS[file.suffix], start))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()  # git may change line ends


def _stamp(name: str) -> bytes:
    """A PNG text chunk with the file's name: a user's own picture, or renamed copy, lacks it."""
    chunk = b"tEXtSoftware\0pipesim report: " + ascii(name).encode()
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
