"""What a pasted scenario, config.json or launch script does to the page's scenario."""

from __future__ import annotations

from contextlib import suppress

from pipesim.errors import InputError
from pipesim.formats.imports import import_text
from pipesim.spec.document import Document
from pipesim.spec.settings import Settings, value_at, with_changes
from pipesim.ui.requests import settings_of

_FOR_THE_OLD_MODEL = ("name", "not_modelled", "measured")


def pasted(text: str, present: Settings) -> tuple[Settings, list[str]]:
    """The new settings, and what to know about them."""
    with suppress(InputError):
        if (settings := settings_of(text)) and settings.keys() <= Document.model_fields.keys():
            return settings, []
    imported = import_text(text, {})
    if imported.is_model_only:
        return with_changes(present, dict.fromkeys(_FOR_THE_OLD_MODEL) | imported.settings), []
    # Launch files rarely say what they run on, and the page has just been told.
    lacking = (key for key in imported.missing if key == "model" or key.startswith("cluster."))
    kept = {key: value for key in lacking if (value := value_at(present, key)) is not None}
    imported = import_text(text, kept) if kept else imported
    return imported.settings, [
        *(f"The text does not decide {key}, so it stays as it was here." for key in kept),
        *(f"Set {key}: {reason}." for key, reason in imported.missing.items()),
        *(f"Assumed: {note}." for note in imported.assumed),
    ]
