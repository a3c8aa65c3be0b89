"""Each program of tests/ported gives its plain form's answer and files, through changes."""

import importlib
import pkgutil

import dpm
import numpy as np
import ported
import pytest
from changes import SIZE
from mpi4py import MPI
from support import on_first


def contents(folder):
    return on_first(lambda: {path.name: path.read_text() for path in folder.glob("*.txt")})


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(ported.__path__)])
def test_it_gives_the_plain_programs_answer(name, folder, monkeypatch):
    program = importlib.import_module(f"ported.{name}")
    monkeypatch.chdir(folder)
    expected, files = program.plain(MPI.COMM_WORLD), contents(folder)
    on_first(lambda: [path.unlink() for path in folder.iterdir()])
    options = {"checkpoint": "saved", "checkpoint_every": 5, "result": "all"}
    for changes in {"schedule": {3: 1, 7: SIZE}}, {"size": 1}:  # the second resumes at step 10
        got = dpm.run(program.ported, **options, **changes)
        np.testing.assert_allclose(got, expected, rtol=1e-7)
        assert contents(folder) == files
