"""What the running code may touch: a command never replaces its input, and pasted text no file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

from pipesim.errors import InputError

AnyPath = str | os.PathLike[str]
_Use = Literal["input", "output"]

_PACKAGE = Path(os.path.abspath(__file__)).parent.parent
_PACKAGED = (_PACKAGE / "data", _PACKAGE / "scenarios", _PACKAGE.parent / "scenarios")
_is_sealed = ContextVar("is_sealed", default=False)
# By device and inode, so that a link or another spelling of a path is the same file.
_uses: ContextVar[dict[tuple[int, int], _Use] | None] = ContextVar("uses", default=None)


@contextmanager
def sealed() -> Iterator[None]:
    """Within it only pipesim's own data exists, and to read or write another file is bad input."""
    token = _is_sealed.set(True)
    try:
        yield
    finally:
        _is_sealed.reset(token)


def _is_in_reach(path: AnyPath) -> bool:
    if not _is_sealed.get():
        return True
    return ".." not in Path(path).parts and any(map(Path(path).is_relative_to, _PACKAGED))


def require_unsealed(name: AnyPath) -> None:
    if not _is_in_reach(name):
        raise InputError("cannot be read here; paste its contents", file=name)


def exists(path: AnyPath) -> bool:
    return _is_in_reach(path) and os.path.exists(path)


def is_file(path: AnyPath) -> bool:
    return _is_in_reach(path) and os.path.isfile(path)


def is_folder(path: AnyPath) -> bool:
    return _is_in_reach(path) and os.path.isdir(path)


def locate(name: AnyPath, folder: Path) -> Path:
    """The path that a file in `folder` means by `name`."""
    return folder / (name if _is_sealed.get() else os.path.expanduser(name))


@contextmanager
def guarding_inputs() -> Iterator[None]:
    """Within it no file is both input and output. Whichever use comes second is refused."""
    token = _uses.set({})
    try:
        yield
    finally:
        _uses.reset(token)


def note_input(path: Path) -> None:
    require_unsealed(path)
    _note(path, "input")


def note_output(path: Path) -> None:
    if _is_sealed.get():
        raise InputError("cannot be written here", file=path)
    _note(path, "output")


def _note(path: Path, use: _Use) -> None:
    if (uses := _uses.get()) is not None and os.path.isfile(path):
        status = path.stat()
        if uses.setdefault((status.st_dev, status.st_ino), use) != use:
            problem = "is this command's input, and would be replaced; choose another -o or --out"
            raise InputError(problem, file=path)
