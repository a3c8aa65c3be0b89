"""dpm's own objects in a checkpoint, whose pickles must outlive any move of the code."""

import inspect
import pickle
import pickletools
import shutil
import subprocess
import sys

import dpm
import kept_objects
import manifests
import pytest
from dpm._checkpoint import old_formats
from mpi4py import MPI
from support import ROOT, on_first

WORLD = MPI.COMM_WORLD


@pytest.mark.parametrize("version", [3, 1])
def test_the_releases_pickles_open_on_launched_and_spawned_members(folder, version):
    if WORLD.rank == 0:
        shutil.copytree(ROOT / f"tests/checkpoint-v{version}-objects", folder, dirs_exist_ok=True)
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


def test_a_new_checkpoint_names_no_module_that_the_sample_does_not(folder):
    """If one of these moves, the sample fails to open, and the reader needs its old name."""

    def find_modules(checkpoint):
        (entry,) = (it for it in manifests.read(checkpoint)["values"] if it["kind"] == "once")
        pickled = (checkpoint / entry["file"]).read_bytes()[entry["offset"] :]
        texts = {text for _, text, _ in pickletools.genops(pickled) if type(text) is str}
        return {text for text in texts if text.startswith("dpm")}

    kept_objects.run(folder, {1: 2}, size=1)
    modules = find_modules(folder / "dpm-000001")
    assert modules == find_modules(ROOT / "tests/checkpoint-v3-objects/dpm-000001")
    assert "dpm._data.history" in modules


def test_old_names_stay_with_the_job_through_a_new_checkpoint(folder):
    on_first(
        lambda: shutil.copytree(ROOT / "tests/checkpoint-v1-objects", folder, dirs_exist_ok=True)
    )
    kept_objects.run(folder, {}, checkpoint_every=1)
    assert on_first(lambda: manifests.read(folder / "dpm-000002"))["has_old_names"]
    kept, first_step = kept_objects.run(folder, {}, size=WORLD.size + 1)
    assert first_step == 3 and all(it["history"] == [it["change"]] for it in kept)


def test_the_source_of_a_public_name_can_be_found():
    for name in ("World", "Cluster", "Executor", "Job", "Clock", "Exchanger", "run", "rollup"):
        assert f" {name}" in inspect.getsource(getattr(dpm, name)).splitlines()[0]


def test_public_objects_pickle_alike_however_dpm_was_imported(tmp_path):
    def pickled(first):
        objects = "[dpm.run, dpm.current_world, dpm.World, dpm.Timeout, dpm.Clock.now]"
        source = f"import pickle, sys; {first}; import dpm; print(pickle.dumps({objects}))"
        return subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path)

    assert pickled("import dpm") == pickled("import dpm._base.errors")


def test_every_old_name_leads_to_its_object():
    old_formats.OldNames()
    for module, names in old_formats._HOMES.items():
        for name in names:
            assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name
