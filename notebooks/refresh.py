"""Executes notebooks and stores their outputs: `python notebooks/refresh.py [NOTEBOOK ...]`."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def refresh(path):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEPIPE_CACHE_DIR"] = folder  # So that autotuning measures anew.
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
        client.execute(cwd=folder)
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            # A report's HTML holds its picture twice more, and GitHub would show that instead.
            if "image/svg+xml" in output.get("data", {}):
                output.data.pop("text/html", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        refresh(path)
