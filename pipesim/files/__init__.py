"""The one way to the files that input names, and to those that a command writes."""

from pipesim.files.access import (
    exists,
    guarding_inputs,
    is_file,
    is_folder,
    locate,
    note_input,
    require_unsealed,
    sealed,
)
from pipesim.files.reading import MAX_TEXT_BYTES, as_read, read_start, read_text
from pipesim.files.writing import claim, staged_folder, write_companion, write_text

__all__ = [
    "MAX_TEXT_BYTES",
    "as_read",
    "claim",
    "exists",
    "guarding_inputs",
    "is_file",
    "is_folder",
    "locate",
    "note_input",
    "read_start",
    "read_text",
    "require_unsealed",
    "sealed",
    "staged_folder",
    "write_companion",
    "write_text",
]
