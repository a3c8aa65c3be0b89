"""dpm's own objects in a checkpoint, whose pickles must outlive any move of the code."""

import pickle
import pickletools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import dpm
import kept_objects
import pytest
from dpm import _pickled_names
from mpi4py import MPI
from support import ROOT

WORLD = MPI.COMM_WORLD
RELEASED = ROOT / "tests/checkpoint-v1-objects"


@pytest.fixture
def folder():
    path = Path(WORLD.bcast(tempfile.mkdtemp() if WORLD.rank == 0 else None))
    yield path
    WORLD.Barrier()
    if WORLD.rank == 0:
        shutil.rmtree(path)


def test_the_releases_pickles_open_on_launched_and_spawned_members(folder):
    if WORLD.rank == 0:
        shutil.copytree(RELEASED, folder, dirs_exist_ok=True)
    size = WORLD.size + 1
    kept, first_step = kept_objects.run(folder, {}, size=size)
    assert first_step == 2
    assert len(kept) == 5 * size + 2  # on each: state twice, once and two tallied; and two rows
    for it in kept:
        assert it["history"] == [it["change"]] and hasattr(it["history"], "plot")
        assert (it["change"].old_size, it["change"].new_size) == (1, 2)
        assert [member.rank for member in it["members"]] == [0, 1]
        assert [offset.rank for offset in it["offsets"]] == [0, 1]
        assert type(it["error"]) is dpm.Timeout
        functions = [dpm.rollup, dpm.exchange, dpm.handshake, dpm.run, dpm.current_world]
        assert it["functions"] == functions
        assert it["methods"] == [dpm.World.grow, dpm.Job.poll, dpm.Clock.now, dpm.Exchanger.wait]
        assert [kind.__name__ for kind in it["classes"]] == ["State", "Tally", "Cluster"]


def test_a_new_checkpoint_names_no_module_that_could_move(folder):
    kept_objects.run(folder, {1: 2}, size=1)
    values = pickle.loads((folder / "dpm-000001/values.pickle").read_bytes())
    texts = {text for _, text, _ in pickletools.genops(values["once"]["once"]) if type(text) is str}
    modules = {text for text in texts if text.startswith("dpm")}
    assert modules == {"dpm", "dpm._clock", "dpm._history", "dpm._job", "dpm._values"}


def test_public_objects_pickle_alike_however_dpm_was_imported(tmp_path):
    def pickled(first):
        objects = "[dpm.run, dpm.current_world, dpm.World, dpm.Timeout, dpm.Clock.now]"
        source = f"import pickle, sys; {first}; import dpm; print(pickle.dumps({objects}))"
        return subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path)

    assert pickled("import dpm") == pickled("import dpm._base.errors")


def test_every_pickled_name_leads_to_an_object_that_pickles_by_a_lasting_name():
    for module, names in _pickled_names._HOMES.items():
        for name in names:
            found = pickle.loads(f"c{module}\n{name}\n.".encode())
            assert found.__name__ == name and found.__module__ in ("dpm", module)
