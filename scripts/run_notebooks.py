"""Run the notebooks that are named, and save their outputs in them."""

import sys
import tempfile

import nbformat
from nbclient import NotebookClient

for path in sys.argv[1:]:
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as folder:  # the checkout would hide the installed dpm
        options = {"record_timing": False, "coalesce_streams": True}
        NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options).execute()
    nbformat.write(notebook, path)
