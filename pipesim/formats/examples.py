"""The example scenarios, which ship inside the package so that they need no clone."""

from __future__ import annotations

from pathlib import Path

from pipesim.errors import InputError
from pipesim.files import is_file

_PACKAGE = Path(__file__).parent.parent


def examples_folder() -> Path:
    """Inside the package once installed, and beside it in a checkout."""
    installed = _PACKAGE / "scenarios"
    return installed if installed.is_dir() else _PACKAGE.parent / "scenarios"


def example_files() -> dict[str, Path]:
    return {file.stem: file for file in sorted(examples_folder().glob("*.yaml"))}


def find_example(file: Path) -> Path:
    """The example that a bare name such as `llama8` stands for, unless a file has that name."""
    if is_file(file) or file.stem not in (examples := example_files()):
        return file
    if str(file) == file.stem:
        return examples[file.stem]
    raise InputError(f"no such file; for the example of that name, write just {file.stem}")
