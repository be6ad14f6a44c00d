"""Replacing files so that a failure leaves the old ones whole, and success keeps their modes."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipesim.errors import InputError, reason_of
from pipesim.files.access import note_output


def claim(path: Path | None) -> None:
    """Say before the work starts that `path` will be written, so that a refusal comes early."""
    if path is None:
        return
    note_output(path)
    with _writing(path):
        if path.is_dir():
            raise InputError("is a folder; move it, or choose another name", file=path)
        if path.exists() and not path.is_file():
            return
        nearest = next(folder for folder in Path(os.path.realpath(path)).parents if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, as UTF-8, with the line ends that `text` has."""
    claim(path)
    with _writing(path):
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(text.encode())
            return
        target = Path(os.path.realpath(path))
        with _staged(target.parent) as draft:
            (draft / target.name).write_bytes(text.encode())


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` only if the block succeeds.

    Other files in `folder` stay, since it may be one that the user keeps things in.
    """
    note_output(folder)
    with _writing(folder), _staged(folder) as draft:
        yield draft


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".pipesim-", dir=folder) as draft:  # mode 700
            yield Path(draft)
            moves = {file: folder / file.name for file in sorted(Path(draft).iterdir())}
            for file, target in moves.items():
                claim(target)
                if target.exists():
                    shutil.copymode(target, file)
            for file, target in moves.items():
                os.replace(file, target)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot be written ({reason_of(error)}); choose another place"
        raise InputError(problem, file=path) from None


def write_companion(path: Path, text: str, named_in: Path) -> str:
    """Write a second file, whose name the user did not choose, beside the one that they did.

    Returns the comment for the end of `named_in`, by which the next call knows the file as its own.
    """

    def comment(data: bytes) -> str:
        return f"# Written with a schedule file of SHA-256 {hashlib.sha256(data).hexdigest()}\n"

    claim(path)
    with _writing(path):
        if os.path.lexists(path):
            old = path.read_bytes() if path.is_file() else b""
            is_own = named_in.is_file() and comment(old).encode() in named_in.read_bytes()
            if old != text.encode() and not is_own:
                problem = "would be replaced, and is not as pipesim wrote it"
                raise InputError(f"{problem}; move it, or choose another -o", file=path)
    write_text(path, text)
    return comment(text.encode())
