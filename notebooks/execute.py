"""Run every notebook here from top to bottom, and fail if a cell does.

    python notebooks/execute.py [--write] [NOTEBOOK ...]

With --write, the notebooks are stored with their new outputs.
"""

import argparse
import os
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config


def execute(file):
    notebook = nbformat.read(file, as_version=4)
    with tempfile.TemporaryDirectory() as empty:  # a notebook must need no file beside it
        local = {"transport": "ipc", "ip": f"{empty}/kernel"} if os.name == "posix" else {}
        config = Config(KernelManager=local)  # so that the kernel opens no port
        NotebookClient(notebook, timeout=300, record_timing=False, config=config).execute(cwd=empty)
    notebook.metadata.language_info = {"name": "python"}  # no version, which would differ
    return notebook


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path)
    parser.add_argument("--write", action="store_true", help="store the new outputs")
    options = parser.parse_args()
    for file in options.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        notebook = execute(file)
        if options.write:
            nbformat.write(notebook, file)
        print(f"{file.name}: ok")
