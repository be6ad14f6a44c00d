"""Where the file is that a script names, when the script was written for another machine."""

from __future__ import annotations

import os
import re
from pathlib import Path

from pipesim.files import is_file
from pipesim.formats.shell import unknown

_MOST_LEVELS = 4  # above the script, where its repository's root may be


class Places:
    """`guessed` has the files that were found only by the end of their path."""

    def __init__(self, script: Path) -> None:
        self.running = [Path(os.path.abspath(script))]  # the outermost first
        self.guessed: list[Path] = []

    def find(self, name: str, working_folder: str = "") -> Path | None:
        """From the folder that `cd` chose, a running script's, the user's, or a repository's."""
        own = self.running[-1].parent
        above = own.parents[:_MOST_LEVELS]
        if unknown.is_known(name):
            chosen = [working_folder] if working_folder and unknown.is_known(working_folder) else []
            near: list[str | Path] = [
                *chosen,
                *(script.parent for script in reversed(self.running)),
                "",
            ]
            for folder in (*near, *(above if "/" in name.removeprefix("./") else ())):
                if is_file(path := Path(os.path.abspath(os.path.join(folder, name)))):
                    return path
        _, *parts = re.split(r"/+", unknown.after_last(name)[-1000:])
        for tail in (parts[start:] for start in range(len(parts))):
            for folder in (own, *(above if len(tail) > 1 else ())):
                if is_file(path := folder.joinpath(*tail)) and path not in self.running:
                    self.guessed.append(path)
                    return path
        return None
